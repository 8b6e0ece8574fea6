// A model's weights as the decoder sees them: views of memory that someone else owns.
#pragma once

#include <span>
#include <vector>

#include "common/model/weight_digest.h"
#include "kernels/backend.h"

namespace cistern {

struct Linear {
  std::vector<Matrix> bands;    // One, unless the matrix's parts differ in format.
  std::span<const float> bias;  // Empty if there is none.

  int num_outputs() const { return bands.back().first_output + bands.back().rows; }
};

// A span is empty, and a matrix has no data, if the model has no such weight.
struct LayerWeights {
  Norm attention_norm;
  Linear qkv;
  std::span<const float> head_norms;
  Linear attention_out;
  std::span<const float> attention_out_norm;
  Norm mlp_norm;
  Linear gate_up;
  Linear down;
  std::span<const float> down_norm;
};

struct ModelWeights {
  Matrix embedding;
  Matrix positions;
  std::vector<std::span<const float>> rope_frequencies;  // Parallel to ModelSpec::ropes.
  std::span<const float> alibi_slopes;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Matrix head;
  WeightDigest digest;  // A hash of the checkpoint bytes that these were loaded from.
};

}  // namespace cistern
