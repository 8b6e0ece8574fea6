#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/text/jinja/value.h"

namespace cistern::jinja {

struct Token {
  enum class Type : uint8_t {
    kText,       // Outside any tag, after whitespace control.
    kDelimiter,  // {{ }} {% %}
    kSymbol,
    kName,
    kString,
    kNumber,
    kEnd,
  };

  Type type = Type::kEnd;
  int line = 0;
  std::string text;  // For a string, without quotes or escapes.
  Value number;
};

// Splits valid UTF-8 as Jinja does with `trim_blocks` and `lstrip_blocks`. The last token is kEnd.
// Throws Error, and keeps `line` at the line being read.
std::vector<Token> Tokenize(std::string_view source, int& line);

}  // namespace cistern::jinja
