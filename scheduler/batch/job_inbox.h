#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <stop_token>
#include <utility>
#include <vector>

#include "common/status.h"
#include "scheduler/batch/input/row.h"

namespace cistern {

// Passes events from other threads to a job's loop: rows that have been read, and attempts that
// have ended. It also counts the bytes in the job's window, and blocks the reader while the window
// is full. Thread-safe.
class JobInbox {
 public:
  struct Events {
    std::deque<Row> rows;
    std::vector<int64_t> ended;             // Row numbers.
    std::optional<absl::Status> input_end;  // OK, or why no more could be read.
  };

  explicit JobInbox(int64_t window_bytes) : window_bytes_(window_bytes) {}

  // The memory that a row holds from AddRow until Release, not counting its reply.
  static int64_t BytesOf(const Row& row) {
    constexpr int64_t kFixedBytes = 640;
    return kFixedBytes + static_cast<int64_t>(row.custom_id.capacity() + row.body.capacity() +
                                              row.model.capacity() +
                                              (row.error ? row.error->message.capacity() : 0));
  }

  // Waits until the row fits in the window, or would be alone in it.
  void AddRow(Row row, const std::stop_token& stop) {
    const int64_t bytes = BytesOf(row);
    std::unique_lock lock(mutex_);
    waiting_bytes_ = bytes;
    has_free_bytes_.wait(lock, stop, [&] { return Fits(bytes); });
    waiting_bytes_ = 0;
    used_bytes_ += bytes;
    events_.rows.push_back(std::move(row));
    has_events_.notify_one();
  }

  // Whether Take will return no further row until some bytes are released.
  bool IsFull() const {
    const std::scoped_lock lock(mutex_);
    return events_.rows.empty() && waiting_bytes_ > 0 && !Fits(waiting_bytes_);
  }

  void Release(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    used_bytes_ -= bytes;
    has_free_bytes_.notify_one();
  }

  void EndInput(absl::Status status) {
    const std::scoped_lock lock(mutex_);
    events_.input_end = std::move(status);
    has_events_.notify_one();
  }

  void EndAttempt(int64_t row_number) {
    const std::scoped_lock lock(mutex_);
    events_.ended.push_back(row_number);
    has_events_.notify_one();
  }

  // Waits up to `timeout` for an event, and returns all that there are.
  Events Take(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    has_events_.wait_for(lock, timeout, [this] {
      return !events_.rows.empty() || !events_.ended.empty() || events_.input_end;
    });
    return std::exchange(events_, {});
  }

 private:
  bool Fits(int64_t bytes) const {
    return used_bytes_ == 0 || used_bytes_ + bytes <= window_bytes_;
  }

  const int64_t window_bytes_;
  mutable std::mutex mutex_;
  std::condition_variable has_events_;
  std::condition_variable_any has_free_bytes_;
  Events events_;
  int64_t used_bytes_ = 0;
  int64_t waiting_bytes_ = 0;  // Of the row that AddRow is waiting to add.
};

}  // namespace cistern
