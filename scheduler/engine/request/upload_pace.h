#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "common/serving_limits.h"
#include "common/units.h"
#include "scheduler/engine/request/byte_budget.h"

namespace cistern {

// Tracks how fast a request's body arrives, and says when its sender is so slow that the body's
// memory should go to another body that is waiting. While none is waiting, any pace will do.
class UploadPace {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr int64_t kMinBytesPerSecond = 128 * kKiB;

  UploadPace(int64_t charged_bytes, Clock::time_point now)
      : charged_bytes_(charged_bytes), due_(now + max_pause()) {}

  // Moves the deadline on for the bytes received, but never more than one allowed pause from now.
  void OnBytes(int64_t bytes, Clock::time_point now) {
    const std::chrono::microseconds earned(1'000'000 * bytes / kMinBytesPerSecond);
    due_ = std::min(std::max(due_, now) + earned, now + max_pause());
  }

  // Moves the deadline on by the time for which the server was not reading.
  void Excuse(Clock::duration time) { due_ += time; }

  bool ShouldGiveWay(const ByteBudget& bodies, Clock::time_point now) const {
    return now > due_ && bodies.IsWanted(charged_bytes_);
  }

 private:
  Clock::duration max_pause() const {
    return std::chrono::milliseconds(charged_bytes_ <= kSmallBodyBytes ? 500 : 2000);
  }

  int64_t charged_bytes_;
  Clock::time_point due_;  // The deadline for the next bytes.
};

}  // namespace cistern
