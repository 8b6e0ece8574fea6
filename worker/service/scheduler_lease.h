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
    void operator()(SchedulerLease* tenancy) const {
      const std::scoped_lock lock(tenancy->mutex_);
      --tenancy->num_calls_;
    }
  };
  // Held through a call. Null if the call is refused.
  using Stay = std::unique_ptr<SchedulerLease, Leave>;

  // `on_change` runs when a scheduler takes over, before any of its calls goes on.
  explicit SchedulerLease(std::function<void(std::string_view scheduler)> on_change)
      : on_change_(std::move(on_change)) {}

  // For a call that only the current tenant may make.
  Stay Enter(std::string_view scheduler) {
    const std::scoped_lock lock(mutex_);
    return EnterIfTenant(scheduler);
  }

  Stay EnterOrTakeOver(std::string_view scheduler) {
    const std::scoped_lock lock(mutex_);
    if (scheduler != tenant_ && num_calls_ == 0) {
      tenant_ = scheduler;
      on_change_(scheduler);
    }
    return EnterIfTenant(scheduler);
  }

 private:
  Stay EnterIfTenant(std::string_view scheduler) {
    if (scheduler != tenant_) return nullptr;
    ++num_calls_;
    return Stay(this);
  }

  std::function<void(std::string_view)> on_change_;
  std::mutex mutex_;
  std::string tenant_;
  int num_calls_ = 0;
};

}  // namespace cistern
