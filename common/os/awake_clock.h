#pragma once

#include <algorithm>
#include <chrono>

namespace cistern {

// A steady clock that stands still while the process is suspended, so that a peer's deadline does
// not pass while we could not have heard from it. It takes any long gap between two readings for a
// suspension, so read it at least every 100 ms while a deadline is running. Not thread-safe.
class AwakeClock {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  TimePoint Now() {
    const TimePoint real = std::chrono::steady_clock::now();
    awake_ += std::min(real - last_reading_, kLongestGap);
    last_reading_ = real;
    return awake_;
  }

 private:
  static constexpr TimePoint::duration kLongestGap = std::chrono::milliseconds(250);

  TimePoint last_reading_ = std::chrono::steady_clock::now();
  TimePoint awake_ = last_reading_;
};

}  // namespace cistern
