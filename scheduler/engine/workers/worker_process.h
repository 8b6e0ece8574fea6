#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "common/capacity.h"
#include "common/status.h"
#include "scheduler/engine/workers/child_process.h"

namespace cistern {

// Where `cistern-worker` or `cistern-worker-cuda` is, if it is installed: beside this program.
std::filesystem::path WorkerProgram(DeviceKind device);

// A worker that this process started, listening on a Unix socket in a private folder. It is killed
// when this is destroyed, or by the kernel when the thread that started it ends in any way.
// Not thread-safe.
class WorkerProcess {
 public:
  // On CUDA, it takes the GPU with its rank's number.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Start(DeviceKind device, int rank);

  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  // Returns false until the worker has made its socket. Then it holds the socket by a descriptor
  // and removes it from disk, so that nothing else can connect, and nothing is left behind even if
  // this process is killed.
  bool TakeSocket();

  // Valid once TakeSocket has succeeded, and for reconnecting after that.
  std::string address() const { return fmt::format("unix:/proc/self/fd/{}", socket_); }

  ChildProcess& child() { return *child_; }

 private:
  explicit WorkerProcess(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path socket_path() const { return folder_ / "socket"; }
  void RemoveFolder() const;

  std::filesystem::path folder_;
  std::unique_ptr<ChildProcess> child_;
  int socket_ = -1;
};

}  // namespace cistern
