#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "common/rpc/worker_credentials.h"
#include "common/status.h"
#include "worker/runtime/worker.h"

namespace cistern {

// Serves a Worker over gRPC, on threads of its own, from Start until it is destroyed.
class WorkerServer {
 public:
  // WorkerFlags describes most of these.
  struct Options {
    std::string address;
    WorkerCredentials credentials;
    std::string model_dir;
    std::string collective_host;
    std::chrono::milliseconds scheduler_timeout = std::chrono::seconds(20);

    // Called when the device is lost, after which only a new process can use it. Must not block.
    std::function<void()> on_device_lost = [] {};
  };

  // The worker must outlive the server.
  static absl::StatusOr<std::unique_ptr<WorkerServer>> Start(Options options, Worker& worker);

  // Cancels the calls that are open, and waits for a step that is running.
  virtual ~WorkerServer() = default;

  // The port that it listens on, if that is on TCP.
  virtual int port() const = 0;
};

}  // namespace cistern
