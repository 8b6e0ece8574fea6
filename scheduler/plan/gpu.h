#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>

#include "common/status.h"
#include "common/units.h"

namespace cistern {

// The driver says only how much of a GPU is in use. Up to this much is counted as the worker's
// context, and the rest as other processes' memory.
inline constexpr int64_t kMaxContextBytes = kGiB;

// The default allowance of host memory for what CUDA's libraries take in warm-up. The probe does
// not warm up, so it cannot measure that.
inline constexpr int64_t kCudaWarmUpBytes = 512 * kMiB;

// The part of a rank's allowance for NCCL that may be in /dev/shm. NCCL's manual asks for 1 GiB
// there, which this comes to on a host of eight GPUs.
inline constexpr int64_t kNcclSharedBytes = 128 * kMiB;

// The GPU that a worker would get.
struct Gpu {
  std::string name;
  int64_t available_bytes = 0;  // For a worker, its context included.
  int64_t context_bytes = 0;
  int64_t resident_bytes = 0;  // On the host, of a worker that has set up CUDA and cuBLAS.
  bool shares_host_memory = false;
  bool drives_display = false;
};

// Asks the CUDA worker at `program`, so that the scheduler needs no CUDA library and survives a
// broken one. A failure says, in one line that can follow "as", why there is no GPU to use.
absl::StatusOr<Gpu> ProbeGpu(const std::filesystem::path& program,
                             std::chrono::milliseconds timeout, int ordinal = 0);

// Probes the first `count` GPUs, and returns a Gpu that has the worst value of each field.
absl::StatusOr<Gpu> ProbeGpus(const std::filesystem::path& program,
                              std::chrono::milliseconds timeout, int count);

}  // namespace cistern
