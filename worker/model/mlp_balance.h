// Moves magnitude from a gated MLP's `up` rows to its `down` columns before they are quantised.
//
// A few columns of `down` meet activations in the thousands, and most of their weights are tiny to
// match. A 5-bit code would round those to zero, although their products matter. Multiplying such a
// column by a power of two, and dividing its row of `up` by the same, changes no exact result and
// lets the codes hold them.
#pragma once

#include <span>
#include <vector>

#include "common/capacity.h"
#include "common/model/checkpoint.h"
#include "common/model/input_file.h"
#include "common/status.h"

namespace cistern {

// The factor for each column of the layer's `down`, from a sample of its rows. Empty if this MLP is
// to stay as it is. `model` is one rank's shard, and `files` are its open files.
absl::StatusOr<std::vector<float>> ReadMlpFactors(std::span<const InputFile> files,
                                                  const ModelLayout& model, int layer,
                                                  Quantization quantization);

}  // namespace cistern
