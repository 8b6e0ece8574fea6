// Qwen2 and Qwen2.5 are Llama with a bias on the queries, keys and values. Qwen3 has norms on the
// queries and keys instead.
#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

// Most checkpoints name a window that no layer uses.
void ReadWindows(const ConfigReader& config, ModelSpec& spec) {
  const bool in_use = config.Flag("use_sliding_window", false);
  const int64_t first_layer = config.Integer("max_window_layers", 28);
  AssignWindows(
      config, in_use ? ReadWindowSize(config, 4096) : kWholeContext,
      [&](int layer) { return layer >= first_layer; }, spec);
}

ModelSpec ReadQwen2Spec(const ConfigReader& config) {
  ModelSpec spec = ReadLlamaLike(config, {.context = 32768});
  for (LayerSpec& layer : spec.layers) layer.mixer.qkv_bias = true;
  ReadWindows(config, spec);
  return spec;
}

ModelSpec ReadQwen3Spec(const ConfigReader& config) {
  ModelSpec spec = ReadLlamaLike(config, {.head_size = 128, .context = 32768});
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.qkv_bias = layer.mixer.out_bias = config.Flag("attention_bias", false);
    layer.mixer.head_norms = true;
  }
  ReadWindows(config, spec);
  return spec;
}

}  // namespace

constexpr Family kQwen2 = {.model_type = "qwen2",
                           .architecture = "Qwen2ForCausalLM",
                           .read_spec = ReadQwen2Spec,
                           .has_windows = true};

constexpr Family kQwen3 = {.model_type = "qwen3",
                           .architecture = "Qwen3ForCausalLM",
                           .read_spec = ReadQwen3Spec,
                           .has_windows = true};

}  // namespace cistern
