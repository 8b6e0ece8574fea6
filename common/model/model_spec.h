#pragma once

#include <string>
#include <vector>

#include "common/model/layer_spec.h"
#include "common/model/rope.h"

namespace cistern {

// The shape of a decoder and the settings that change its results. Families differ only in how
// they fill this in and in how they store their tensors.
struct ModelSpec {
  std::string family;  // The `model_type` of config.json.
  int vocab_size = 0;
  int hidden_size = 0;
  int max_position_embeddings = 0;  // The longest context that may be asked for.
  int default_context = 0;

  std::vector<LayerSpec> layers;  // At least one.

  // A model encodes positions in one of three ways.
  std::vector<RopeSpec> ropes;      // Each layer names the one that it uses.
  std::vector<float> alibi_slopes;  // One for each query head. All layers have the same heads.
  bool learned_positions = false;

  NormKind norm = NormKind::kRms;  // Before each half of a layer, and before the output head.
  float norm_epsilon = 0;

  float embedding_scale = 1;
  bool tied_head = false;        // The embedding table is also the output head.
  bool normalised_head = false;  // Each row of the output head is divided by its length.
  bool overflows_f16 = false;    // The activations do not fit f16, whatever type the weights have.

  int num_layers() const { return static_cast<int>(layers.size()); }

  friend bool operator==(const ModelSpec&, const ModelSpec&) = default;
};

}  // namespace cistern
