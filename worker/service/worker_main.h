#pragma once

#include <functional>
#include <span>

#include "common/status.h"
#include "worker/runtime/device.h"
#include "worker/service/worker_flags.h"

namespace cistern {

// What one worker program has that another does not.
struct WorkerProgram {
  const char* name;
  // Called before any thread starts.
  std::function<absl::StatusOr<Device>(const WorkerFlags&)> make_device;
  std::function<absl::Status(int gpu)> probe;  // Empty if it uses no GPU.
};

// The whole of a worker program. Returns its exit status if it does not come to serve. Once it
// does, it exits with 0 on SIGTERM or SIGINT, and with 1 if it loses its device or a step hangs. It
// ignores SIGHUP.
int WorkerMain(std::span<char* const> argv, const WorkerProgram& program);

}  // namespace cistern
