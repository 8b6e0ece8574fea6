// Llama 1 to 3, and the models that declare themselves to be one, such as SmolLM2 and TinyLlama.
#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

ModelSpec ReadSpec(const ConfigReader& config) {
  ModelSpec spec = ReadLlamaLike(config, {});
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.qkv_bias = layer.mixer.out_bias = config.Flag("attention_bias", false);
    layer.feed_forward.bias = config.Flag("mlp_bias", false);
  }
  config.RequireFlag("rope_interleaved", false);
  return spec;
}

}  // namespace

constexpr Family kLlama = {
    .model_type = "llama", .architecture = "LlamaForCausalLM", .read_spec = ReadSpec};

}  // namespace cistern
