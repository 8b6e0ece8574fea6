#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace cistern {

// Finds one string in bytes that arrive one at a time (Knuth, Morris and Pratt). Immutable: a
// search's whole state is how many bytes of the string the input ends with.
class StopString {
 public:
  // `text` is not empty, and must outlive this.
  explicit StopString(std::string_view text) : text_(text), fallback_(text.size() + 1) {
    for (int matched = 2; matched <= size(); ++matched) {
      fallback_[matched] = Advance(fallback_[matched - 1], text[matched - 1]);
    }
  }

  // The state after one more byte; size() is a match. `matched` is less than size().
  int Advance(int matched, char byte) const {
    while (matched > 0 && text_[matched] != byte) matched = fallback_[matched];
    return text_[matched] == byte ? matched + 1 : 0;
  }

  // The state from which to search on after a match.
  int Resume() const { return fallback_.back(); }

  std::string_view text() const { return text_; }
  int size() const { return static_cast<int>(text_.size()); }
  int64_t memory_bytes() const { return sizeof(*this) + fallback_.capacity() * sizeof(int); }

 private:
  std::string_view text_;

  // For each prefix of the string, the size of its longest proper prefix that is also a suffix.
  std::vector<int> fallback_;
};

}  // namespace cistern
