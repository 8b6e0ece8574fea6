#pragma once

#include <atomic>
#include <mutex>

#include "common/status.h"
#include "scheduler/core/sequence.h"
#include "scheduler/engine/server_status.h"

namespace cistern {

// Lets requests into the engine while it serves and its queue has room. Thread-safe.
class AdmissionGate {
 public:
  explicit AdmissionGate(int max_queued_requests) : max_queued_requests_(max_queued_requests) {}

  // The state that the server has been asked to be in, which is never kRecovering. When SetMode
  // returns, every request that was admitted earlier has been counted, so none can follow a Sleep.
  ServerState mode() const { return mode_; }
  void SetMode(ServerState mode) {
    const std::scoped_lock lock(mutex_);
    mode_ = mode;
  }

  // Refuses requests from now on, whatever the mode is or becomes.
  void Close() { closed_ = true; }
  bool closed() const { return closed_; }

  bool lets_in() const { return mode_ == ServerState::kServing && !closed_; }

  // Requests are still admitted during a recovery.
  void SetRecovering(bool recovering) { recovering_ = recovering; }

  ServerState state() const {
    if (closed_) return ServerState::kDraining;
    const ServerState mode = mode_;
    return mode == ServerState::kServing && recovering_ ? ServerState::kRecovering : mode;
  }

  absl::Status Refusal() const {
    return absl::UnavailableError(fmt::format("the server is {}", NameOf(state())));
  }

  // A request is queued from here until its first step or its end.
  absl::StatusOr<RequestId> Enter() {
    const std::scoped_lock lock(mutex_);
    if (!lets_in()) return Refusal();
    if (num_queued_ >= max_queued_requests_) {
      return absl::ResourceExhaustedError(
          fmt::format("{} requests are queued already: try again shortly", max_queued_requests_));
    }
    ++num_queued_;
    return ++last_request_id_;
  }
  void LeaveQueue() { --num_queued_; }
  int num_queued() const { return num_queued_; }

 private:
  const int max_queued_requests_;
  std::mutex mutex_;
  std::atomic<ServerState> mode_ = ServerState::kStarting;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> recovering_ = false;
  std::atomic<int> num_queued_ = 0;
  RequestId last_request_id_;
};

}  // namespace cistern
