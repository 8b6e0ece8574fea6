#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

namespace cistern {

// One thread that runs work in the order given. Thread-safe.
class WorkQueue {
 public:
  // `name` is the thread's, at most 15 bytes.
  explicit WorkQueue(const char* name);
  ~WorkQueue() { Stop(); }

  // After Stop, drops the work and returns false.
  bool Post(std::function<void()> work);

  // Runs `work` at that time, unless another alarm replaces it or the queue stops first. Only the
  // queue's own work may call this.
  void SetAlarm(std::chrono::steady_clock::time_point time, std::function<void()> work);

  // Runs what has been posted, and what that posts in turn, then ends the thread.
  void Stop();

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> work_;
  std::optional<std::chrono::steady_clock::time_point> alarm_at_;
  std::function<void()> alarm_work_;
  bool stopping_ = false;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace cistern
