#pragma once

#include <absl/functional/function_ref.h>

#include <condition_variable>
#include <mutex>
#include <utility>

namespace cistern {

// Passes values from one thread to another, and holds at most one. The sender gets a used value
// back for each one that it puts, so that neither thread need allocate or free between steps.
template <typename T>
class Handoff {
 public:
  explicit Handoff(T first_spent = T()) : value_(std::move(first_spent)) {}

  // Waits until the last value has been taken. After Close, it passes nothing.
  void Put(T& value) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !is_full_ || closed_; });
    if (closed_) return;
    std::swap(value, value_);
    is_full_ = true;
    lock.unlock();
    changed_.notify_one();
  }

  // Waits for a value and lends it to `use`, or returns false if it is closed and empty.
  bool Take(absl::FunctionRef<void(T&)> use) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_full_ || closed_; });
    if (!is_full_) return false;
    use(value_);
    is_full_ = false;
    lock.unlock();
    changed_.notify_one();
    return true;
  }

  // Either thread may call this.
  void Close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  T value_;
  bool is_full_ = false;
  bool closed_ = false;
};

}  // namespace cistern
