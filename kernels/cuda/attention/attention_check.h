#pragma once

#include <cuda_runtime_api.h>

#include "common/model/model_spec.h"
#include "common/status.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/staging.h"

namespace cistern::cuda {

// The fastest kernels that the GPU has.
AttentionKernels BestAttentionFor(const Gpu& gpu);

// From `best` down, the first kernels that give what the plain one does, on a small batch that
// takes each of their paths. They are then ready to launch. Overwrites a few MiB at the start of
// both sides of `room`.
absl::StatusOr<AttentionKernels> ChooseAttention(cudaStream_t stream, AttentionKernels best,
                                                 KvFormat kv_format, const ModelSpec& spec,
                                                 const Mirror& room);

}  // namespace cistern::cuda
