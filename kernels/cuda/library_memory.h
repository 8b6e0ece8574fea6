// Measures the memory that cuBLAS, NCCL, kernel code and graphs allocate for themselves, which the
// plan cannot compute.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/capacity.h"
#include "common/status.h"
#include "kernels/cuda/gpu.h"

namespace cistern::cuda {

// This process's memory use at one moment.
struct MemoryUse {
  // Unset where the driver does not say, as under MIG or where it has another id for the process.
  std::optional<int64_t> own_gpu_bytes;
  int64_t whole_gpu_bytes = 0;  // Other processes' too.
  int64_t host_bytes = 0;       // Resident.
};

// `gpu` is the calling thread's device.
absl::StatusOr<MemoryUse> MeasureMemoryUse(const Gpu& gpu);

struct LibraryMemory {
  int64_t gpu_bytes = 0;
  int64_t host_bytes = 0;
  // About growth beyond the plan that is not an error, because another process may have caused it
  // or no budget forbids it.
  std::vector<std::string> warnings;
};

// Fails if the process grew by more than the plan allows. `pinned_bytes` of that were the caller's.
absl::StatusOr<LibraryMemory> CheckGrowth(const MemoryUse& before, const MemoryUse& after,
                                          int64_t pinned_bytes, const CudaOptions& plan);

}  // namespace cistern::cuda
