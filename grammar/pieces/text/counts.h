#pragma once

#include <algorithm>
#include <cstdint>

namespace cistern::pieces {

// How many of something there may be: characters, items, properties or repetitions.
struct Counts {
  static constexpr int kUnbounded = 1 << 30;

  int min = 0;
  int max = kUnbounded;

  auto operator<=>(const Counts&) const = default;

  bool bounded() const { return max != kUnbounded; }
  bool empty() const { return min > max; }
  bool Contains(int64_t count) const { return min <= count && count <= max; }

  Counts operator&(Counts other) const {
    return {std::max(min, other.min), std::min(max, other.max)};
  }

  // How many more there may be after the first `count`.
  Counts After(int count) const {
    return {std::max(min - count, 0), bounded() ? max - count : kUnbounded};
  }
};

}  // namespace cistern::pieces
