#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "common/status.h"

namespace cistern {

// Holds the reason for a server or a job to stop: OK for a signal, or else a failure. Only the
// first reason is kept. The signals are SIGINT, SIGTERM and, unless the process ignores it, SIGHUP.
// Thread-safe. Construct it before any other thread, since threads inherit a signal mask.
class Shutdown {
 public:
  Shutdown();
  ~Shutdown();

  void Request(absl::Status reason);

  // Returns the reason as soon as there is one, or nothing after the timeout.
  std::optional<absl::Status> WaitFor(std::chrono::milliseconds timeout);

  // Whether there is no time to finish the work in hand: a second signal has come, or one that this
  // process sent itself.
  bool urgent() const { return urgent_; }

 private:
  void WatchSignals();

  std::mutex mutex_;
  std::condition_variable requested_;
  std::optional<absl::Status> reason_;
  std::atomic<bool> urgent_ = false;
  std::thread signal_thread_;
};

}  // namespace cistern
