// The few declarations that Cistern needs from NVML, the driver's management library. Its header is
// not in every toolkit.
#pragma once

#include <cstdint>

namespace cistern::cuda::nvml {

inline constexpr int kSuccess = 0;
inline constexpr uint64_t kUnknown = ~uint64_t{0};

using Device = void*;

struct Process {
  unsigned pid;
  uint64_t bytes;  // On the GPU.
  unsigned gpu_instance;
  unsigned compute_instance;
};

using Init = int();
using Shutdown = int();
using FindDevice = int(const char* pci_bus_id, Device* device);
// `count` goes in as the array's length, and comes out as the number of processes.
using ListProcesses = int(Device device, unsigned* count, Process* processes);

}  // namespace cistern::cuda::nvml
