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

// The values that a family gives to fields that config.json leaves out. With no default, as in
// Llama, `vocab_size` and `num_heads` are required, and the next two are computed from `num_heads`.
struct ShapeDefaults {
  std::optional<int> vocab_size;
  std::optional<int> num_heads;
  std::optional<int> num_kv_heads;
  std::optional<int> head_size;
  int context = 2048;
  double norm_epsilon = 1e-6;
  bool tied_head = false;
};

// Reads the sizes, under the field names that most families share with Llama. All layers come out
// alike, and the family then changes those that differ.
ModelSpec ReadShape(const ConfigReader& config, const ShapeDefaults& defaults);

// Reads the sizes, `hidden_act`, and a RoPE that rotates whole heads.
ModelSpec ReadLlamaLike(const ConfigReader& config, const ShapeDefaults& defaults);

// Sets the head size and the usual scale, 1 / sqrt(size). An error names `field`.
void SetHeadSize(const ConfigReader& config, std::string_view field, int size,
                 AttentionSpec& attention);

// Gives every layer's MLP the activation that `field` names.
void ReadActivation(const ConfigReader& config, std::string_view field, Activation fallback,
                    ModelSpec& spec);

// Gives all layers one RoPE, and sets the context lengths that its scaling allows.
void ReadRope(const ConfigReader& config, ModelSpec& spec);

// For the families that do not implement `partial_rotary_factor`.
void RefusePartialRope(const ConfigReader& config, const ModelSpec& spec);

// Reads `sliding_window`, which is `fallback` if left out and kWholeContext if null.
int ReadWindowSize(const ConfigReader& config, int fallback);

// Gives a window of `size` to the layers that `layer_types` marks as sliding. If config.json has no
// `layer_types`, `slides` chooses the layers.
void AssignWindows(const ConfigReader& config, int size, absl::FunctionRef<bool(int layer)> slides,
                   ModelSpec& spec);

}  // namespace cistern
