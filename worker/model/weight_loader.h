#pragma once

#include <cstddef>
#include <span>

#include "common/capacity.h"
#include "common/model/checkpoint.h"
#include "common/status.h"
#include "kernels/backend.h"
#include "worker/model/model_weights.h"

namespace cistern {

// Reads each weight into its region of `arena`, which must be zeros. The rows pass through memory
// that the plan already counts, so loading takes none of its own. An error names the file.
absl::StatusOr<ModelWeights> LoadWeights(const ModelLayout& model, const Capacity& capacity,
                                         std::span<std::byte> arena, Backend& backend);

}  // namespace cistern
