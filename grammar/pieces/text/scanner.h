#pragma once

#include <optional>
#include <string_view>

#include "common/utf8.h"
#include "grammar/pieces/text/counts.h"

namespace cistern::pieces {

// Reads valid UTF-8 from the front, with the tokens that a regex and a GBNF grammar both have.
// Whatever is not found is not consumed.
class Scanner {
 public:
  // The parsers recurse once for each group.
  static constexpr int kMaxGroupDepth = 64;

  explicit Scanner(std::string_view text) : text_(text), rest_(text) {}

  bool done() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }
  std::string_view consumed() const { return text_.substr(0, text_.size() - rest_.size()); }
  bool Sees(std::string_view prefix) const { return rest_.starts_with(prefix); }

  bool Take(std::string_view prefix) {
    if (!Sees(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  // Not at the end.
  char32_t TakeCharacter() { return PopFirstCharacter(rest_); }

  std::string_view TakeWhile(const auto& wanted) {
    const std::string_view taken(rest_.begin(), std::ranges::find_if_not(rest_, wanted));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // What follows a backslash: n, r, t, f, v, xHH, uHHHH or UHHHHHHHH.
  std::optional<char32_t> TakeCharacterEscape();

  // *, +, ?, {n}, {n,} or {n,m}. The counts are empty if n > m or either is too large.
  std::optional<Counts> TakeQuantifier();

 private:
  std::optional<char32_t> TakeHex(std::string_view letter, size_t num_digits);
  std::optional<int> TakeCount();

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace cistern::pieces
