#pragma once

#include <cstdint>
#include <optional>

#include "common/capacity.h"
#include "common/os/system_limits.h"
#include "scheduler/plan/gpu.h"

namespace cistern {

// What this process may use.
struct Machine {
  int64_t physical_bytes = 0;
  std::optional<int64_t> cgroup_bytes;    // Only a limit under the physical memory counts.
  std::optional<int64_t> shm_bytes;       // The size of /dev/shm, if it has one.
  int num_cpus = 1;                       // The lesser of the affinity mask and the CPU quota.
  std::optional<int64_t> max_open_files;  // The hard limit, which `serve` raises the soft one to.
  bool cgroup_is_throttled = false;       // `cgroup_bytes` is memory.high.
  std::optional<Gpu> gpu;                 // If set, the plan gives each rank a GPU like this.

  DeviceKind device() const { return gpu ? DeviceKind::kCuda : DeviceKind::kCpu; }
  bool has_discrete_gpu() const { return gpu && !gpu->shares_host_memory; }
};

// Leaves `gpu` unset: ChooseDevice probes for one.
Machine InspectMachine();

}  // namespace cistern
