#pragma once

#include "common/status.h"
#include "kernels/cuda/gpu.h"

namespace cistern::cuda {

// Opens the GPU and tries all that a worker will ask of it: mapping memory as the arena does,
// running one of this build's kernels, and starting cuBLAS. A failure says why in one line.
absl::StatusOr<Gpu> TryGpu(int ordinal);

}  // namespace cistern::cuda
