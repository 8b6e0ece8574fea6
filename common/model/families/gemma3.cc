// Gemma 3: norms before and after each half of a layer. Most layers have a sliding window, and
// those use a RoPE of their own. The larger models also have a vision tower, which is left out.
#include <array>
#include <cmath>

#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

// Indices into ModelSpec::ropes, in the order in which ReadRopes adds them.
constexpr int kGlobalRope = 0;
constexpr int kLocalRope = 1;

void ReadRopes(const ConfigReader& config, ModelSpec& spec) {
  const auto add = [&](const ConfigReader& settings, double theta) {
    spec.ropes.push_back(ReadRopeSpec(config, settings, spec.layers.front().mixer.head_size,
                                      spec.max_position_embeddings, theta));
  };
  const ConfigReader by_type = config.Object("rope_parameters");
  const ConfigReader full = by_type.Object("full_attention");
  if (config.Has("rope_parameters") && !by_type.Has("full_attention") &&
      !by_type.Has("sliding_attention")) {
    config.Refuse("rope_parameters", "must have settings for full_attention or sliding_attention");
  }
  add(config.Has("rope_scaling") ? config.Object("rope_scaling") : full,
      full.PositiveNumber("rope_theta", config.PositiveNumber("rope_theta", 1e6)));
  add(by_type.Object("sliding_attention"), config.PositiveNumber("rope_local_base_freq", 1e4));
  RefusePartialRope(config, spec);
}

ModelSpec ReadTextSpec(const ConfigReader& config) {
  ModelSpec spec = ReadShape(config, {.vocab_size = 262208,
                                      .num_heads = 8,
                                      .num_kv_heads = 4,
                                      .head_size = 256,
                                      .context = 131072,
                                      .tied_head = true});
  ReadActivation(config, "hidden_activation", Activation::kGeluTanh, spec);
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.qkv_bias = layer.mixer.out_bias = config.Flag("attention_bias", false);
    layer.mixer.scale = 1 / std::sqrt(config.PositiveNumber("query_pre_attn_scalar", 256));
    layer.mixer.head_norms = layer.mixer.out_norm = layer.feed_forward.out_norm = true;
  }
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden_size));
  spec.overflows_f16 = true;
  ReadRopes(config, spec);

  const int period = config.Size("sliding_window_pattern", kMaxLayers, 6);
  AssignWindows(
      config, config.Size("sliding_window", kMaxPositions, 4096),
      [period](int layer) { return (layer + 1) % period != 0; }, spec);
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.rope = layer.cache_group() == CacheGroup::kWindow ? kLocalRope : kGlobalRope;
  }

  config.RequireFlag("use_bidirectional_attention", false);
  for (const char* field : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (config.Has(field)) config.Refuse(field, "only null is supported");
  }
  return spec;
}

ModelSpec ReadSpecWithVision(const ConfigReader& config) {
  ModelSpec spec = ReadTextSpec(config.Object("text_config"));
  spec.tied_head = config.Flag("tie_word_embeddings", true);
  return spec;
}

constexpr TensorScheme kTensors = {.attention_out_norm = "post_attention_layernorm",
                                   .mlp_norm = "pre_feedforward_layernorm",
                                   .down_norm = "post_feedforward_layernorm",
                                   .norms_stored_minus_one = true};

constexpr std::array kAliases = {Alias{"", "language_model."},
                                 Alias{"model.", "model.language_model."}};

}  // namespace

constexpr Family kGemma3Text = {.model_type = "gemma3_text",
                                .architecture = "Gemma3ForCausalLM",
                                .read_spec = ReadTextSpec,
                                .tensors = kTensors,
                                .has_windows = true};

constexpr Family kGemma3 = {.model_type = "gemma3",
                            .architecture = "Gemma3ForConditionalGeneration",
                            .read_spec = ReadSpecWithVision,
                            .tensors = kTensors,
                            .aliases = kAliases,
                            .has_windows = true};

}  // namespace cistern
