#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "common/serving_limits.h"
#include "common/units.h"
#include "scheduler/engine/request/byte_budget.h"

namespace cistern {

// Follows a body that is being read under a charge, and says when its sender is so slow that the
// room should go to a body that is waiting. While none is waiting, any pace will do.
class UploadPace {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr int64_t kMinBytesPerSecond = 128 * kKiB;

  UploadPace(int64_t charged_bytes, Clock::time_point now)
      : charged_bytes_(charged_bytes), due_(now + max_pause()) {}

  // Bytes earn time, but no more than one pause can be saved up.
  void OnBytes(int64_t bytes, Clock::time_point now) {
    const std::chrono::microseconds earned(1'000'000 * bytes / kMinBytesPerSecond);
    due_ = std::min(std::max(due_, now) + earned, now + max_pause());
  }

  // For time in which the server was not reading.
  void Excuse(Clock::duration time) { due_ += time; }

  bool ShouldGiveWay(const ByteBudget& bodies, Clock::time_point now) const {
    return now > due_ && bodies.IsWanted(charged_bytes_);
  }

 private:
  Clock::duration max_pause() const {
    return std::chrono::milliseconds(charged_bytes_ <= kSmallBodyBytes ? 500 : 2000);
  }

  int64_t charged_bytes_;
  Clock::time_point due_;  // When the next bytes must have come.
};

}  // namespace cistern
