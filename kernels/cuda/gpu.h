#pragma once

#include <cstdint>
#include <string>

#include "common/status.h"

namespace cistern::cuda {

struct Gpu {
  bool is_hopper() const { return compute_capability == 90; }
  bool has_fp8() const { return compute_capability >= 89; }

  std::string name;
  std::string pci_bus_id;
  int compute_capability = 0;  // 90 for 9.0.
  int num_multiprocessors = 0;
  bool shares_host_memory = false;
  bool drives_display = false;
  int64_t free_bytes = 0;  // With this process's context already on it.
  int64_t total_bytes = 0;
};

// Makes it the calling thread's device. If Cistern cannot use it, says why in one line.
absl::StatusOr<Gpu> OpenGpu(int ordinal);

// Of the calling thread's device.
absl::StatusOr<int64_t> FreeBytes();

}  // namespace cistern::cuda
