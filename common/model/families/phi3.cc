// Phi-3, Phi-3.5-mini and Phi-4: Llama with stacked projections. RoPE may rotate part of a head.
#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

ModelSpec ReadSpec(const ConfigReader& config) {
  ModelSpec spec = ReadShape(config, {.context = 4096, .norm_epsilon = 1e-5});
  ReadActivation(config, "hidden_act", Activation::kSilu, spec);
  ReadRope(config, spec);
  AssignWindows(
      config, ReadWindowSize(config, kWholeContext), [](int /*layer*/) { return true; }, spec);
  return spec;
}

}  // namespace

constexpr Family kPhi3 = {.model_type = "phi3",
                          .architecture = "Phi3ForCausalLM",
                          .read_spec = ReadSpec,
                          .tensors = {.queries = "self_attn.qkv_proj",
                                      .keys = "self_attn.qkv_proj",
                                      .values = "self_attn.qkv_proj",
                                      .gate = "mlp.gate_up_proj",
                                      .up = "mlp.gate_up_proj"},
                          .has_windows = true};

}  // namespace cistern
