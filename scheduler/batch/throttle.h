#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

namespace cistern {

// Decides when a job may start another attempt. A refusal lowers the limit to the number of
// attempts that are still running, and each answer raises it by one.
class Throttle {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Throttle(int max_running) : max_running_(max_running), limit_(max_running) {}

  bool MayStart(Clock::time_point now) const { return num_running_ < limit_ && now >= resume_at_; }

  void OnStart() { ++num_running_; }

  void OnAnswer() {
    --num_running_;
    limit_ = std::min(limit_ + 1, max_running_);
    resume_at_ = {};
    pause_ = kShortestPause;
    stuck_since_.reset();
  }

  void OnRefusal(Clock::time_point now) {
    limit_ = std::max(--num_running_, 1);
    if (num_running_ > 0) return;
    resume_at_ = now + pause_;
    pause_ = std::min(2 * pause_, kLongestPause);
    if (!stuck_since_) stuck_since_ = now;
  }

  // When the server began to refuse every attempt. Unset once it has answered one.
  std::optional<Clock::time_point> stuck_since() const { return stuck_since_; }

 private:
  static constexpr std::chrono::milliseconds kShortestPause{25};
  static constexpr std::chrono::milliseconds kLongestPause{1000};

  const int max_running_;
  int limit_;
  int num_running_ = 0;
  Clock::time_point resume_at_;
  std::chrono::milliseconds pause_ = kShortestPause;
  std::optional<Clock::time_point> stuck_since_;
};

}  // namespace cistern
