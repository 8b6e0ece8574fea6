// Names the usual reasons why a text that looks like JSON is not.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

namespace cistern {

// The cause and remedy for a text that stops being JSON at `offset`, or empty if it is not known.
inline std::string_view NameJsonMistake(std::string_view text, size_t offset) {
  struct Mistake {
    std::string_view start;
    std::string_view advice;
  };
  constexpr std::string_view kComment = "JSON has no comments, so take this one out";
  constexpr std::string_view kPython = "this is Python's notation, so write it with json.dumps";
  static constexpr auto kMistakes = std::to_array<Mistake>({
      {"NaN",
       "JSON has no NaN, which Python writes for a missing value, such as an empty cell in pandas; "
       "give a value or null, or leave the field out"},
      {"Infinity", "JSON has no Infinity; give a finite number, or leave the field out"},
      {"```", "this is a Markdown code fence, so take it out"},
      {"//", kComment},
      {"/*", kComment},
      {"#", kComment},
      {"'", kPython},
      {"True", kPython},
      {"False", kPython},
      {"None", kPython},
  });
  const std::string_view rest = text.substr(offset);
  for (const Mistake& mistake : kMistakes) {
    if (rest.starts_with(mistake.start)) return mistake.advice;
  }
  if (rest.empty()) return offset > 0 ? "it ends too soon, and may be cut short" : "";
  const size_t previous = text.substr(0, offset).find_last_not_of(" \t\r\n");
  const bool follows_comma = previous != std::string_view::npos && text[previous] == ',';
  if (follows_comma && (rest.starts_with('}') || rest.starts_with(']'))) {
    return "JSON allows no comma before a closing bracket, so take it out";
  }
  return "";
}

}  // namespace cistern
