#pragma once

#include <string>
#include <vector>

#include "common/model/layer_kinds.h"
#include "common/model/rope.h"

namespace cistern {

// The shape of a decoder and the settings that change its results. Families differ only in how
// they fill this in and in how they store their tensors.
struct ModelSpec {
  std::string family;  // The `model_type` of config.json.
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_size = 0;
  int max_position_embeddings = 0;  // The longest context that may be asked for.
  int default_context = 0;

  // The three ways to tell positions. Of two RoPEs, the second is for the layers with a window.
  std::vector<RopeSpec> ropes;
  std::vector<float> alibi_slopes;  // One for each head.
  bool learned_positions = false;

  std::vector<int> windows;  // One for each layer, unless none has a window.
  double attention_scale = 1;
  bool scale_by_depth = false;  // Layer i divides that by i + 1.

  NormKind norm = NormKind::kRms;
  float norm_epsilon = 0;
  bool head_norms = false;    // On each query and key.
  bool update_norms = false;  // On what attention and the MLP add to the residual stream.

  Activation activation = Activation::kSilu;
  bool gated_mlp = true;

  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;

  float embedding_scale = 1;
  bool tied_head = false;        // The embedding table is also the output head.
  bool normalised_head = false;  // Each of its rows counts as if its length were 1.
  bool overflows_f16 = false;    // Its activations do, whatever type its weights are stored in.

  int query_size() const { return num_heads * head_size; }
  int kv_size() const { return num_kv_heads * head_size; }  // Of the keys, or of the values.
  int qkv_size() const { return query_size() + (2 * kv_size()); }
  int gate_up_size() const { return (gated_mlp ? 2 : 1) * intermediate_size; }
  int WindowOf(int layer) const { return windows.empty() ? kWholeContext : windows[layer]; }

  friend bool operator==(const ModelSpec&, const ModelSpec&) = default;
};

}  // namespace cistern
