#pragma once

#include <cuda_runtime_api.h>

#include "common/model/model_spec.h"
#include "common/status.h"
#include "kernels/cuda/staging.h"

namespace cistern::cuda {

// Whether the tensor-core kernels give what their plain twin does, on a small batch that takes each
// of their paths. Overwrites a few MiB at the start of both sides of `room`.
absl::StatusOr<bool> AttentionKernelsAgree(cudaStream_t stream, DType dtype, const ModelSpec& spec,
                                           const Mirror& room);

}  // namespace cistern::cuda
