#include "common/model/families/fields.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

namespace cistern {
namespace {

constexpr int kLargestHead = 512;

// `rope_scaling` replaces all of `rope_parameters`, even the settings that it says nothing about.
// Transformers then falls back on values that the model was not trained with.
void RefuseHiddenRopeSetting(const ConfigReader& config, std::string_view field, double fallback) {
  const ConfigReader scaling = config.Object("rope_scaling");
  const ConfigReader parameters = config.Object("rope_parameters");
  if (!config.Has("rope_scaling") || scaling.Has(field) || !parameters.Has(field)) return;
  const double hidden = parameters.PositiveNumber(field);
  if (hidden == config.PositiveNumber(field, fallback)) return;
  config.Refuse("rope_scaling",
                fmt::format("replaces rope_parameters, whose {} of {} would be lost; move the "
                            "scaling's fields into rope_parameters",
                            field, hidden));
}

AttentionSpec ReadHeads(const ConfigReader& config, const ShapeDefaults& defaults,
                        int hidden_size) {
  const int num_heads = config.Size("num_attention_heads", kMaxHeads, defaults.num_heads);
  const int num_kv_heads =
      config.Size("num_key_value_heads", kMaxHeads, defaults.num_kv_heads.value_or(num_heads));
  if (num_heads % num_kv_heads != 0) {
    config.Refuse("num_key_value_heads", fmt::format("{} does not divide num_attention_heads, {}",
                                                     num_kv_heads, num_heads));
  }
  AttentionSpec attention{.num_heads = num_heads, .num_kv_heads = num_kv_heads};
  const int head_size = defaults.head_size.value_or(hidden_size / num_heads);
  SetHeadSize(config, "head_dim", config.Size("head_dim", kLargestHead, head_size), attention);
  return attention;
}

Activation ParseActivation(const ConfigReader& config, std::string_view field) {
  const std::string name =
      config.OneOf(field, {"silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"});
  if (name == "gelu") return Activation::kGelu;
  return name.starts_with("gelu") ? Activation::kGeluTanh : Activation::kSilu;
}

}  // namespace

ModelSpec ReadShape(const ConfigReader& config, const ShapeDefaults& defaults) {
  ModelSpec spec;
  spec.vocab_size = config.Size("vocab_size", kMaxVocabulary, defaults.vocab_size);
  spec.hidden_size = config.Size("hidden_size", kMaxHiddenSize);
  const MlpSpec mlp{.intermediate_size = config.Size("intermediate_size", kMaxIntermediateSize)};
  const int num_layers = config.Size("num_hidden_layers", kMaxLayers);
  spec.layers.assign(num_layers,
                     {.mixer = ReadHeads(config, defaults, spec.hidden_size), .feed_forward = mlp});
  spec.default_context = spec.max_position_embeddings =
      config.Size("max_position_embeddings", kMaxPositions, defaults.context);
  spec.norm_epsilon =
      static_cast<float>(config.PositiveNumber("rms_norm_eps", defaults.norm_epsilon));
  spec.tied_head = config.Flag("tie_word_embeddings", defaults.tied_head);
  return spec;
}

ModelSpec ReadLlamaLike(const ConfigReader& config, const ShapeDefaults& defaults) {
  ModelSpec spec = ReadShape(config, defaults);
  ReadActivation(config, "hidden_act", Activation::kSilu, spec);
  ReadRope(config, spec);
  RefusePartialRope(config, spec);
  return spec;
}

void SetHeadSize(const ConfigReader& config, std::string_view field, int size,
                 AttentionSpec& attention) {
  if (size < 2 || size > kLargestHead || size % 2 != 0) {
    config.Refuse(field, fmt::format("heads of {} are not supported (supported: even, to {})", size,
                                     kLargestHead));
    size = 2;
  }
  attention.head_size = size;
  attention.scale = 1 / std::sqrt(size);
}

void ReadActivation(const ConfigReader& config, std::string_view field, Activation fallback,
                    ModelSpec& spec) {
  const Activation activation = config.Has(field) ? ParseActivation(config, field) : fallback;
  for (LayerSpec& layer : spec.layers) layer.feed_forward.activation = activation;
}

void ReadRope(const ConfigReader& config, ModelSpec& spec) {
  const ConfigReader settings =
      config.Object(config.Has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (settings.Has("full_attention")) {
    settings.Refuse("full_attention", "this family has no settings for each type of layer");
  }
  constexpr double kUsualTheta = 10000;
  RefuseHiddenRopeSetting(config, "rope_theta", kUsualTheta);
  RefuseHiddenRopeSetting(config, "partial_rotary_factor", 1);
  const int stated = spec.max_position_embeddings;
  const RopeSpec& rope = spec.ropes.emplace_back(
      ReadRopeSpec(config, settings, spec.layers.front().mixer.head_size, stated,
                   config.PositiveNumber("rope_theta", kUsualTheta)));
  for (LayerSpec& layer : spec.layers) layer.mixer.rope = 0;

  // config.json may state the context before scaling or after it. Only YaRN says which.
  const auto stretched = [&](int context) {
    return static_cast<int>(std::clamp<double>(context * rope.factor, stated, kMaxPositions));
  };
  if (rope.scaling == RopeScaling::kLinear) {
    spec.max_position_embeddings = stretched(stated);
  } else if (rope.scaling == RopeScaling::kYarn) {
    spec.default_context = spec.max_position_embeddings = stretched(rope.original_context);
  } else if (rope.scaling == RopeScaling::kLongRope) {
    spec.default_context = std::min(stated, rope.original_context);
  }
}

void RefusePartialRope(const ConfigReader& config, const ModelSpec& spec) {
  for (const RopeSpec& rope : spec.ropes) {
    if (rope.size == spec.layers.front().mixer.head_size) continue;
    config.Refuse("partial_rotary_factor", "only 1 is supported in this family");
  }
}

int ReadWindowSize(const ConfigReader& config, int fallback) {
  if (config.IsNull("sliding_window")) return kWholeContext;
  return config.Size("sliding_window", kWholeContext, fallback);
}

void AssignWindows(const ConfigReader& config, int size, absl::FunctionRef<bool(int layer)> slides,
                   ModelSpec& spec) {
  constexpr std::string_view kField = "layer_types";
  constexpr std::string_view kSliding = "sliding_attention";
  const std::vector<std::string> types = config.EachOneOf(kField, {"full_attention", kSliding});
  if (config.Has(kField) && std::ssize(types) != spec.num_layers()) {
    config.Refuse(kField,
                  fmt::format("has {} entries for {} layers", types.size(), spec.num_layers()));
    return;
  }
  if (size == kWholeContext && std::ranges::count(types, kSliding) > 0) {
    config.Refuse(kField, "has sliding_attention, but no sliding_window is in use");
  }
  for (int layer = 0; layer < spec.num_layers(); ++layer) {
    const bool has_window = types.empty() ? slides(layer) : types[layer] == kSliding;
    if (has_window) spec.layers[layer].mixer.window = size;
  }
}

}  // namespace cistern
