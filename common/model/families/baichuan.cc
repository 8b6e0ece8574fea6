// Baichuan 2: Llama with stacked queries, keys and values, and a normalised head. The 13B model has
// ALiBi in place of RoPE. Each repository's own code decides these things and config.json is
// silent, so they are inferred from the sizes.
#include <bit>
#include <cmath>
#include <vector>

#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

// Only the 7B model is published with `max_position_embeddings`, but users add it to the 13B.
bool UsesAlibi(const ConfigReader& config, const ModelSpec& spec) {
  if (spec.hidden_size == 4096) return false;
  return spec.hidden_size == 5120 || !config.Has("max_position_embeddings");
}

// The first Baichuan has the same `model_type` and a plain head. Fine-tuning may add tokens to its
// 64,000, but not as many as Baichuan 2 has.
bool IsFirstGeneration(const ModelSpec& spec) {
  return spec.vocab_size >= 64000 && spec.vocab_size < 125696;
}

// With n the largest power of two up to `num_heads`, the first n slopes are a geometric sequence
// that ends at 2^-8. Any further slopes lie halfway, in ratio, between those.
std::vector<float> AlibiSlopes(int num_heads) {
  const int num_geometric = static_cast<int>(std::bit_floor(static_cast<unsigned>(num_heads)));
  std::vector<float> slopes(num_heads);
  for (int head = 0; head < num_heads; ++head) {
    const double steps = head < num_geometric ? head + 1 : head - num_geometric + 0.5;
    slopes[head] = static_cast<float>(std::exp2(-8 * steps / num_geometric));
  }
  return slopes;
}

ModelSpec ReadSpec(const ConfigReader& config) {
  ModelSpec spec =
      ReadLlamaLike(config, {.context = config.Size("model_max_length", kMaxPositions, 4096)});
  if (UsesAlibi(config, spec)) {
    spec.ropes.clear();
    for (LayerSpec& layer : spec.layers) layer.mixer.rope.reset();
    spec.alibi_slopes = AlibiSlopes(spec.layers.front().mixer.num_heads);
  }
  spec.normalised_head = !IsFirstGeneration(spec);
  config.RequireFlag("tie_word_embeddings", false);
  return spec;
}

}  // namespace

constexpr Family kBaichuan = {
    .model_type = "baichuan",
    .architecture = "BaichuanForCausalLM",
    .other_spelling = "BaiChuanForCausalLM",
    .read_spec = ReadSpec,
    .tensors = {
        .queries = "self_attn.W_pack", .keys = "self_attn.W_pack", .values = "self_attn.W_pack"}};

}  // namespace cistern
