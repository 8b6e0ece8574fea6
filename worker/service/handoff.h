#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

namespace cistern {

// Passes values from one thread to another, and holds at most one.
template <typename T>
class Handoff {
 public:
  // Waits for room. Once closed, it drops the value.
  void Put(T value) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !value_ || closed_; });
    if (!closed_) value_ = std::move(value);
    lock.unlock();
    changed_.notify_one();
  }

  // Waits for a value, or returns none if it is closed and empty.
  std::optional<T> Take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return value_ || closed_; });
    std::optional<T> value = std::exchange(value_, std::nullopt);
    lock.unlock();
    changed_.notify_one();
    return value;
  }

  // Either end may.
  void Close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<T> value_;
  bool closed_ = false;
};

}  // namespace cistern
