#pragma once

#include <memory>

#include "common/model/region.h"
#include "kernels/arena.h"

namespace cistern {

// An arena on GPU `ordinal` that ends with `releasable`, which is whole pages of kCudaPageBytes.
// RESOURCE_EXHAUSTED if the GPU has too little free memory.
absl::StatusOr<std::unique_ptr<Arena>> MakeCudaArena(int ordinal, Region releasable);

}  // namespace cistern
