// The fields of config.json that families have in common.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <string_view>

#include "common/model/config_reader.h"
#include "common/model/model_spec.h"

namespace cistern {

// Far beyond any real model, and low enough that no size in bytes can overflow.
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxHiddenSize = 1 << 16;
inline constexpr int kMaxIntermediateSize = 1 << 20;
inline constexpr int kMaxLayers = 1 << 10;
inline constexpr int kMaxHeads = 1 << 10;

// What a family means by leaving a field out. Where that is unset, as in Llama, the vocabulary and
// the heads are required, and the other two follow from them.
struct ShapeDefaults {
  std::optional<int> vocab_size;
  std::optional<int> num_heads;
  std::optional<int> num_kv_heads;
  std::optional<int> head_size;
  int context = 2048;
  double norm_epsilon = 1e-6;
  bool tied_head = false;
};

// The sizes, under the names that most families have taken over from Llama.
ModelSpec ReadShape(const ConfigReader& config, const ShapeDefaults& defaults);

// Those, `hidden_act`, and a RoPE that turns whole heads.
ModelSpec ReadLlamaLike(const ConfigReader& config, const ShapeDefaults& defaults);

// Sets the size and the usual scale of attention. An error blames `field`.
void SetHeadSize(const ConfigReader& config, std::string_view field, int size, ModelSpec& spec);

Activation ReadActivation(const ConfigReader& config, std::string_view field, Activation fallback);

// One RoPE for all layers, and the contexts that its scaling allows.
void ReadRope(const ConfigReader& config, ModelSpec& spec);

// For the families that have no `partial_rotary_factor`.
void RequireWholeHeadsToTurn(const ConfigReader& config, const ModelSpec& spec);

// `sliding_window`, which is `fallback` if left out and kWholeContext if null.
int ReadWindowSize(const ConfigReader& config, int fallback);

// Gives the window to the layers that `layer_types` names or, without that, to those that `slides`.
void AssignWindows(const ConfigReader& config, int size, absl::FunctionRef<bool(int layer)> slides,
                   ModelSpec& spec);

}  // namespace cistern
