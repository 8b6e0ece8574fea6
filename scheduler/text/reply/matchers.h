// Recognise fixed text in bytes that arrive one at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "scheduler/text/reply/syntax.h"

namespace cistern {

// Passes text on until a marker comes. It holds back what may be the start of the marker, and the
// white space before that. The marker's first byte must not come again in it.
class MarkerFinder {
 public:
  static constexpr size_t kMaxSpaces = 32;

  MarkerFinder() = default;
  explicit MarkerFinder(std::string_view marker, size_t max_spaces = kMaxSpaces)
      : marker_(marker), max_spaces_(max_spaces) {}

  // Appends what is now known to be text. Returns true if the byte completes the marker, which is
  // then held until Take.
  bool Feed(char byte, std::string& text);

  bool is_in_marker() const { return num_matched_ > 0; }

  // Gives up what is held, and starts again.
  std::string Take();

 private:
  std::string_view marker_;
  size_t max_spaces_ = 0;
  size_t num_matched_ = 0;
  std::string held_;
};

// Reads one of two phrases from its start, ignoring white space. No spelling may be the start of
// another. A phrase with no spelling is never matched.
class PhraseMatcher {
 public:
  enum class Result : uint8_t { kMore, kFirst, kSecond, kNeither };

  PhraseMatcher() = default;
  explicit PhraseMatcher(const Phrase& first, const Phrase& second = {})
      : rests_{first[0], first[1], second[0], second[1]} {}

  Result Feed(char byte);

 private:
  std::array<std::string_view, 4> rests_;  // What is left of each spelling. Empty if it has failed.
};

}  // namespace cistern
