#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/rpc/worker_credentials.h"
#include "common/status.h"

namespace cistern {

struct WorkerFlags {
  bool help = false;
  bool version = false;
  bool probe = false;
  int gpu = 0;
  std::vector<uint16_t> ping_ports;

  std::string listen;
  WorkerCredentials credential_files;
  std::string model_dir;        // If empty, the scheduler's.
  std::string collective_host;  // If empty, it follows from the addresses.
  std::chrono::milliseconds scheduler_timeout = std::chrono::seconds(20);
};

extern const std::string_view kWorkerUsage;

// A failure is wrong usage. `argv` starts with the program's name.
absl::StatusOr<WorkerFlags> ParseWorkerFlags(std::span<char* const> argv);

}  // namespace cistern
