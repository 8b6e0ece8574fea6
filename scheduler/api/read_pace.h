#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "common/units.h"

namespace cistern {

// Tells a client that reads its reply slowly from one that has stopped.
//
// The two look alike for minutes: a client's kernel and its HTTP library each take a whole buffer
// at once, and then nothing until the program has used most of it. So what a client takes earns it
// the time to use it, at the rate of kBytesPerTimeout for each stall timeout.
class ReadPace {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  static constexpr int64_t kBytesPerTimeout = 4 * kKiB;
  static constexpr int kMaxEarnedTimeouts = 64;

  // `taken_bytes` counts from the same origin here and in Note.
  explicit ReadPace(TimePoint::duration stall_timeout, int64_t taken_bytes = 0)
      : timeout_(stall_timeout), taken_bytes_(taken_bytes) {}

  // Records how much the client has taken so far. The time that it earns adds up, so this suits a
  // caller that sees a buffer go a piece at a time.
  void Note(int64_t taken_bytes, TimePoint now) {
    Earn(taken_bytes, std::max(busy_until_, now), now);
  }

  // For a caller that looks only when a write has been waiting, and so sees a whole buffer go at
  // once. The time does not add up, so a client that takes little and often saves none.
  void NoteWhileBlocked(int64_t taken_bytes, TimePoint now) { Earn(taken_bytes, now, now); }

  // For a write that has been waiting since `blocked_since`. Earned time does not count while the
  // server is `crowded`, as other clients then need what this one holds.
  bool HasStalled(TimePoint blocked_since, TimePoint now, bool crowded) const {
    return now - std::max(blocked_since, crowded ? last_taken_ : busy_until_) >= timeout_;
  }

 private:
  void Earn(int64_t taken_bytes, TimePoint from, TimePoint now) {
    if (taken_bytes <= taken_bytes_) return;
    const int64_t bytes =
        std::min(taken_bytes - taken_bytes_, kMaxEarnedTimeouts * kBytesPerTimeout);
    taken_bytes_ = taken_bytes;
    last_taken_ = now;
    busy_until_ = std::clamp(from + timeout_ / kBytesPerTimeout * bytes, busy_until_,
                             now + kMaxEarnedTimeouts * timeout_);
  }

  TimePoint::duration timeout_;
  int64_t taken_bytes_;
  TimePoint last_taken_;
  // When a client reading at the slowest rate would have used all that it took.
  TimePoint busy_until_;
};

}  // namespace cistern
