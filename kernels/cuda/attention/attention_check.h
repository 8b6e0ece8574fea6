#pragma once

#include <cuda_runtime_api.h>

#include "common/model/model_spec.h"
#include "common/status.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/staging.h"

namespace cistern::cuda {

// The fastest kernels that the GPU has for a pool of this format.
AttentionKernels BestAttentionFor(const Gpu& gpu, KvFormat kv_format);

// Returns the fastest kernels, starting from `best`, that agree with the plain kernel on a small
// batch that exercises each of their paths. They are then ready to launch. Overwrites a few MiB at
// the start of both sides of `scratch`.
absl::StatusOr<AttentionKernels> ChooseAttention(cudaStream_t stream, AttentionKernels best,
                                                 DType dtype, KvFormat kv_format,
                                                 const ModelSpec& spec, const Mirror& scratch);

}  // namespace cistern::cuda
