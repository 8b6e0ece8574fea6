// The CUDA back end. Nothing here needs CUDA's headers.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "common/capacity.h"
#include "common/model/model_spec.h"
#include "kernels/backend.h"
#include "kernels/peers.h"

namespace cistern {

// A back end on GPU `ordinal`, for a shape that CudaNeeds() accepts. `scratch` is device memory,
// as LayOutCudaScratch sizes it, and then CudaBandScratchBytes if there are quantised matrices. It
// outlives the back end, and nothing is kept in it between steps.
//
// The shape and the capacity only bound what ops may be given: fewer heads, smaller heads and a
// smaller vocabulary work too. Until WarmUp, ops take any shape and may allocate to prepare for it.
absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int ordinal, const ModelSpec& spec,
                                                         const Capacity& capacity,
                                                         std::span<std::byte> scratch,
                                                         const Peers& peers = {});

}  // namespace cistern
