// InternLM2 and InternLM2.5: Llama under other names, with queries, keys and values interleaved.
#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

ModelSpec ReadSpec(const ConfigReader& config) {
  ModelSpec spec = ReadLlamaLike(config, {});
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.qkv_bias = layer.mixer.out_bias = config.Flag("bias", true);
  }
  return spec;
}

}  // namespace

constexpr Family kInternLm2 = {.model_type = "internlm2",
                               .architecture = "InternLM2ForCausalLM",
                               .read_spec = ReadSpec,
                               .tensors = {.embedding = "model.tok_embeddings",
                                           .head = "output",
                                           .attention_norm = "attention_norm",
                                           .queries = "attention.wqkv",
                                           .keys = "attention.wqkv",
                                           .values = "attention.wqkv",
                                           .attention_out = "attention.wo",
                                           .mlp_norm = "ffn_norm",
                                           .gate = "feed_forward.w1",
                                           .up = "feed_forward.w3",
                                           .down = "feed_forward.w2",
                                           .qkv_by_group = true}};

}  // namespace cistern
