#pragma once

#include <cuda_runtime_api.h>

#include "common/kv_format.h"
#include "common/status.h"
#include "kernels/cuda/staging.h"

namespace cistern::cuda {

// Writes a few tokens to a pool of 8-bit codes, and fails unless the plain attention over them is
// as near to the host's, which has no codes, as the format allows. Comparing attention kernels
// cannot show this, because they all read the same codes and widen them alike. Does nothing for a
// 16-bit format. Overwrites under 1 MiB at the start of both sides of `scratch`.
absl::Status CheckKvCodes(cudaStream_t stream, DType dtype, KvFormat format, int head_size,
                          const Mirror& scratch);

}  // namespace cistern::cuda
