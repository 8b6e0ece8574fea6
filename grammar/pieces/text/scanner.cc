#include "grammar/pieces/text/scanner.h"

#include <absl/strings/ascii.h>

#include <charconv>

#include "grammar/pieces/text/char_set.h"

namespace cistern::pieces {

std::optional<char32_t> Scanner::TakeCharacterEscape() {
  constexpr std::pair<std::string_view, char32_t> kControls[] = {
      {"n", '\n'}, {"r", '\r'}, {"t", '\t'}, {"f", '\f'}, {"v", '\v'}};
  for (const auto& [letter, control] : kControls) {
    if (Take(letter)) return control;
  }
  if (const auto character = TakeHex("x", 2)) return character;
  if (const auto character = TakeHex("u", 4)) return character;
  return TakeHex("U", 8);
}

std::optional<Counts> Scanner::TakeQuantifier() {
  if (Take("*")) return Counts{};
  if (Take("+")) return Counts{.min = 1};
  if (Take("?")) return Counts{.max = 1};

  Scanner ahead = *this;
  if (!ahead.Take("{")) return std::nullopt;
  const std::optional<int> min = ahead.TakeCount();
  const std::optional<int> max = ahead.Take(",") ? ahead.TakeCount() : min;
  if (!min || !ahead.Take("}")) return std::nullopt;
  *this = ahead;
  if (std::max(*min, max.value_or(0)) >= Counts::kUnbounded) return Counts{1, 0};
  return Counts{*min, max.value_or(Counts::kUnbounded)};
}

std::optional<char32_t> Scanner::TakeHex(std::string_view letter, size_t num_digits) {
  if (!Sees(letter) || rest_.size() <= num_digits) return std::nullopt;
  const std::string_view digits = rest_.substr(1, num_digits);
  uint32_t code = 0;
  if (std::from_chars(digits.begin(), digits.end(), code, 16).ptr != digits.end())
    return std::nullopt;
  if (code > kLastCharacter) return std::nullopt;
  rest_.remove_prefix(1 + num_digits);
  return code;
}

std::optional<int> Scanner::TakeCount() {
  const std::string_view digits = TakeWhile(absl::ascii_isdigit);
  if (digits.empty()) return std::nullopt;
  int count = Counts::kUnbounded;  // Stays if the number does not fit.
  std::from_chars(digits.begin(), digits.end(), count);
  return count;
}

}  // namespace cistern::pieces
