#pragma once

#include <cstdint>

namespace cistern::pieces {

// Bounds the time and memory that one piece takes to translate. It counts steps and not seconds,
// so the same piece always has the same outcome. Once it is exhausted, whatever takes an Effort
// returns quickly, with a result that must be thrown away.
class Effort {
 public:
  explicit Effort(int64_t steps = 8'000'000) : steps_left_(steps) {}

  // Whether the work may go on.
  bool Spend(int64_t steps) {
    steps_left_ -= steps;
    return !exhausted();
  }

  int64_t steps_left() const { return steps_left_; }
  void Exhaust() { steps_left_ = -1; }
  bool exhausted() const { return steps_left_ < 0; }

 private:
  int64_t steps_left_;
};

}  // namespace cistern::pieces
