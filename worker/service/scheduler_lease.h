#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

namespace cistern {

// Keeps a worker for one scheduler at a time: the one that has a call open. A scheduler's Step
// stream is open from before Initialize to the end of its epoch. Thread-safe.
class SchedulerLease {
 public:
  struct Leave {
    void operator()(SchedulerLease* lease) const {
      const std::scoped_lock lock(lease->mutex_);
      --lease->num_calls_;
    }
  };
  // Held through a call. Null if the call is refused.
  using Guard = std::unique_ptr<SchedulerLease, Leave>;

  // `on_change` runs when a scheduler takes over, before any of its calls goes on.
  explicit SchedulerLease(std::function<void(std::string_view scheduler)> on_change)
      : on_change_(std::move(on_change)) {}

  // For a call that only the scheduler which holds the lease may make.
  Guard Enter(std::string_view scheduler) {
    const std::scoped_lock lock(mutex_);
    return EnterIfHolder(scheduler);
  }

  Guard EnterOrTakeOver(std::string_view scheduler) {
    const std::scoped_lock lock(mutex_);
    if (scheduler != holder_ && num_calls_ == 0) {
      holder_ = scheduler;
      on_change_(scheduler);
    }
    return EnterIfHolder(scheduler);
  }

 private:
  Guard EnterIfHolder(std::string_view scheduler) {
    if (scheduler != holder_) return nullptr;
    ++num_calls_;
    return Guard(this);
  }

  std::function<void(std::string_view)> on_change_;
  std::mutex mutex_;
  std::string holder_;
  int num_calls_ = 0;
};

}  // namespace cistern
