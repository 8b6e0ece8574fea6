// GPT-2: learned positions, LayerNorm, an MLP with no gate, and biases everywhere.
#include <array>

#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

ModelSpec ReadSpec(const ConfigReader& config) {
  // In transformers, Llama's name for a size overrides GPT-2's own.
  const auto field = [&](const char* own, const char* usual) {
    return config.Has(usual) ? usual : own;
  };
  ModelSpec spec{.learned_positions = true, .norm = NormKind::kLayer};
  spec.vocab_size = config.Size("vocab_size", kMaxVocabulary, 50257);
  spec.hidden_size = config.Size(field("n_embd", "hidden_size"), kMaxHiddenSize);

  MlpSpec mlp{.gated = false, .bias = true};
  mlp.intermediate_size = config.Size("n_inner", kMaxIntermediateSize, 4 * spec.hidden_size);
  const int num_layers = config.Size(field("n_layer", "num_hidden_layers"), kMaxLayers);
  const int num_heads = config.Size(field("n_head", "num_attention_heads"), kMaxHeads);
  if (spec.hidden_size % num_heads != 0) {
    config.Refuse("n_head",
                  fmt::format("{} does not divide n_embd, {}", num_heads, spec.hidden_size));
  }
  AttentionSpec attention{
      .num_heads = num_heads, .num_kv_heads = num_heads, .qkv_bias = true, .out_bias = true};
  SetHeadSize(config, "n_head", spec.hidden_size / num_heads, attention);
  spec.default_context = spec.max_position_embeddings =
      config.Size(field("n_positions", "max_position_embeddings"), kMaxPositions, 1024);
  if (!config.Flag("scale_attn_weights", true)) attention.scale = 1;
  spec.layers.assign(num_layers, {.mixer = attention, .feed_forward = mlp});
  if (config.Flag("scale_attn_by_inverse_layer_idx", false)) {
    for (int layer = 0; layer < num_layers; ++layer) spec.layers[layer].mixer.scale /= layer + 1;
  }

  spec.norm_epsilon = static_cast<float>(config.PositiveNumber("layer_norm_epsilon", 1e-5));
  ReadActivation(config, "activation_function", Activation::kGeluTanh, spec);
  spec.tied_head = config.Flag("tie_word_embeddings", true);
  config.RequireFlag("add_cross_attention", false);
  return spec;
}

// The original checkpoints were saved without the "transformer." prefix, and with the causal mask.
constexpr std::array kAliases = {Alias{"transformer.", ""}};
constexpr std::array<std::string_view, 2> kMasks = {".attn.bias", ".attn.masked_bias"};

}  // namespace

constexpr Family kGpt2 = {.model_type = "gpt2",
                          .architecture = "GPT2LMHeadModel",
                          .read_spec = ReadSpec,
                          .tensors = {.embedding = "transformer.wte",
                                      .positions = "transformer.wpe",
                                      .final_norm = "transformer.ln_f",
                                      .layers = "transformer.h",
                                      .attention_norm = "ln_1",
                                      .queries = "attn.c_attn",
                                      .keys = "attn.c_attn",
                                      .values = "attn.c_attn",
                                      .attention_out = "attn.c_proj",
                                      .mlp_norm = "ln_2",
                                      .up = "mlp.c_fc",
                                      .down = "mlp.c_proj",
                                      .transposed = true},
                          .aliases = kAliases,
                          .buffers = kMasks};

}  // namespace cistern
