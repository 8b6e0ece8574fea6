#include "scheduler/engine/work_queue.h"

#include <pthread.h>

#include <utility>

namespace cistern {

WorkQueue::WorkQueue(const char* name) : thread_([this] { Run(); }) {
  pthread_setname_np(thread_.native_handle(), name);
}

bool WorkQueue::Post(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    if (stopped_) return false;
    work_.push_back(std::move(work));
  }
  posted_.notify_one();
  return true;
}

void WorkQueue::SetAlarm(std::chrono::steady_clock::time_point time, std::function<void()> work) {
  alarm_at_ = time;
  alarm_work_ = std::move(work);
}

void WorkQueue::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void WorkQueue::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    const auto is_due = [this] { return stopping_ || !work_.empty(); };
    if (!alarm_at_) {
      posted_.wait(lock, is_due);
    } else if (!posted_.wait_until(lock, *alarm_at_, is_due)) {
      alarm_at_.reset();
      work_.push_back(std::exchange(alarm_work_, nullptr));
    }
    if (work_.empty()) break;
    {
      // Destroyed outside the lock too: what it captured may post.
      const std::function<void()> work = std::move(work_.front());
      work_.pop_front();
      lock.unlock();
      work();
    }
    lock.lock();
  }
  stopped_ = true;
}

}  // namespace cistern
