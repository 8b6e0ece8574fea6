// The CUDA back end's start-up: opens the GPU, and chooses the kernels that work on it.
#pragma once

#include <cstddef>
#include <span>

#include "common/backend_report.h"
#include "common/capacity.h"
#include "common/model/model_spec.h"
#include "common/status.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/library_memory.h"
#include "kernels/cuda/matmul/multiplier.h"
#include "kernels/cuda/step_queue.h"
#include "kernels/peers.h"

namespace cistern::cuda {

// Everything that the back end's ops run with.
struct GpuSetup {
  int ordinal = 0;
  Gpu gpu;
  int head_size = 0;
  MemoryUse use_before;  // Measured at the same point as in the probe, whose figures the plan uses.
  Capacity capacity;
  Peers peers;
  StepQueue queue;
  Multiplier multiplier;
  AttentionKernels attention = AttentionKernels::kPlain;
  float* attention_partials = nullptr;
  float* sampling_scratch = nullptr;
};

// Takes MakeCudaBackend's arguments. A fast kernel that fails its check on this GPU is replaced by
// a slower one.
absl::StatusOr<GpuSetup> SetUpGpu(int ordinal, const ModelSpec& spec, const Capacity& capacity,
                                  std::span<std::byte> scratch, const Peers& peers);

// Names the GPU and the kernels, and warns of each kernel that was replaced.
BackendReport ReportOf(const GpuSetup& setup, const LibraryMemory& libraries);

}  // namespace cistern::cuda
