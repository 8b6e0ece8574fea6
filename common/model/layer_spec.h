// The description of one decoder layer. A model's layers need not be alike, so the decoder, the
// weight table, the split over ranks and the memory count all read each layer's own.
#pragma once

#include <cstdint>
#include <optional>

#include "common/model/layer_kinds.h"

namespace cistern {

// Causal self-attention, with its input and output projections.
struct AttentionSpec {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_size = 0;
  int window = kWholeContext;  // How many tokens a query sees, its own included.
  std::optional<int> rope;     // An index into ModelSpec::ropes, if the layer uses one.
  double scale = 1;            // Multiplies the product of a query and a key.

  bool qkv_bias = false;
  bool out_bias = false;
  bool head_norms = false;  // An RMS norm on each query and each key.
  bool out_norm = false;    // An RMS norm on the output, before it joins the residual stream.

  int query_size() const { return num_heads * head_size; }
  int kv_size() const { return num_kv_heads * head_size; }  // Of the keys, or of the values.
  int qkv_size() const { return query_size() + (2 * kv_size()); }

  friend bool operator==(const AttentionSpec&, const AttentionSpec&) = default;
};

// A dense MLP: down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it has no gate.
struct MlpSpec {
  int intermediate_size = 0;
  Activation activation = Activation::kSilu;
  bool gated = true;
  bool bias = false;
  bool out_norm = false;  // An RMS norm on the output, before it joins the residual stream.

  int gate_up_size() const { return (gated ? 2 : 1) * intermediate_size; }

  friend bool operator==(const MlpSpec&, const MlpSpec&) = default;
};

// Which of a sequence's earlier tokens a layer needs to have cached. The groups share one block
// table, so a window's older blocks are kept too.
enum class CacheGroup : uint8_t { kFull, kWindow };

struct LayerSpec {
  AttentionSpec mixer;   // The half of the layer that combines tokens.
  MlpSpec feed_forward;  // The half that works on each token alone.

  CacheGroup cache_group() const {
    return mixer.window == kWholeContext ? CacheGroup::kFull : CacheGroup::kWindow;
  }

  friend bool operator==(const LayerSpec&, const LayerSpec&) = default;
};

}  // namespace cistern
