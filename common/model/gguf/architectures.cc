#include "common/model/gguf/architectures.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "common/model/formats/stored_tensor.h"

namespace cistern {
namespace {

constexpr std::string_view kWindowKey = "attention.sliding_window";

// A window here would not say which layers have it, so it passes only if it can have no effect.
void AddLlamaFields(GgufSettings& settings, nlohmann::json& config) {
  const int64_t window = settings.Integer(kWindowKey, 0);
  if (window != 0 && window < config["max_position_embeddings"].get<int64_t>()) {
    settings.Refuse(kWindowKey, "is not supported in this architecture");
  }
}

void AddInternLm2Fields(GgufSettings& settings, nlohmann::json& config) {
  AddLlamaFields(settings, config);
  config["bias"] = false;
}

// The file does not say how positions are encoded, and llama.cpp goes by the number of layers.
void AddBaichuanFields(GgufSettings& settings, nlohmann::json& config) {
  constexpr int kLayersWithRope = 32;
  constexpr int kLayersWithAlibi = 40;
  if (config["num_hidden_layers"] == kLayersWithAlibi) {
    config["model_max_length"] = config["max_position_embeddings"];
    config.erase("max_position_embeddings");
  } else if (config["num_hidden_layers"] != kLayersWithRope) {
    settings.Refuse("block_count", "must be 32 or 40, as it decides between RoPE and ALiBi");
  }
}

void AddPhi3Fields(GgufSettings& settings, nlohmann::json& config) {
  const int64_t window = settings.Integer(kWindowKey, 0);
  if (window != 0) config["sliding_window"] = window;
}

void AddGpt2Fields(GgufSettings& settings, nlohmann::json& config) {
  config["n_inner"] = config["intermediate_size"];
  config["layer_norm_epsilon"] = settings.Number("attention.layer_norm_epsilon");
}

// Files leave out `query_pre_attn_scalar`. It is the head size in all but the 27B model.
void AddGemma3Fields(GgufSettings& settings, nlohmann::json& config) {
  constexpr int kLayersOf27b = 62;
  config["query_pre_attn_scalar"] = config["head_dim"];
  if (config["num_hidden_layers"] == kLayersOf27b) {
    config["query_pre_attn_scalar"] =
        config["hidden_size"].get<double>() / config["num_attention_heads"].get<double>();
  }
  config["rope_local_base_freq"] = settings.Number("rope.freq_base_swa", 10000);

  constexpr std::string_view kPatternKey = "attention.sliding_window_pattern";
  const int64_t window = settings.Integer(kWindowKey, 0);
  if (window == 0) {
    settings.Skip(kPatternKey);
    config["sliding_window_pattern"] = 1;
    return;
  }
  config["sliding_window"] = window;
  if (!settings.IsArray(kPatternKey)) {
    config["sliding_window_pattern"] = settings.Integer(kPatternKey, 6);
    return;
  }
  for (const int64_t slides : settings.Integers(kPatternKey)) {
    config["layer_types"].push_back(slides != 0 ? "sliding_attention" : "full_attention");
  }
}

constexpr auto kGgufArchitectures = std::to_array<GgufArchitecture>({
    {.name = "baichuan",
     .family = &kBaichuan,
     .add_fields = AddBaichuanFields,
     .interleaves_heads = true,
     .may_be_tied = false},
    {.name = "gemma3", .family = &kGemma3Text, .add_fields = AddGemma3Fields},
    {.name = "gpt2", .family = &kGpt2, .add_fields = AddGpt2Fields, .has_rope = false},
    {.name = "internlm2",
     .family = &kInternLm2,
     .add_fields = AddInternLm2Fields,
     .interleaves_heads = true,
     .may_be_tied = false},
    {.name = "llama", .family = &kLlama, .add_fields = AddLlamaFields, .interleaves_heads = true},
    {.name = "phi3", .family = &kPhi3, .add_fields = AddPhi3Fields, .stacks_gate_and_up = true},
    {.name = "qwen2", .family = &kQwen2, .add_fields = AddLlamaFields},
    {.name = "qwen3", .family = &kQwen3, .add_fields = AddLlamaFields},
});

}  // namespace

absl::StatusOr<const GgufArchitecture*> FindArchitecture(const GgufFile& file) {
  const std::string path = file.path().string();
  ASSIGN_OR_RETURN(const std::string type, file.Text("general.type", "model"));
  if (type == "adapter") {
    return Invalid(
        "{}: is an adapter, and adapters are not supported. Merge it into its base model with "
        "llama-export-lora",
        path);
  }
  if (type != "model") {
    return Invalid(R"({}: general.type is "{}", so this is not a language model's file)", path,
                   Printable(type));
  }
  ASSIGN_OR_RETURN(const std::string name, file.Text("general.architecture"));
  const int64_t num_experts = file.Integer(name + ".expert_count").value_or(0);
  if (num_experts != 0) {
    return Invalid("{}: this {} model is a mixture of {} experts, which is not supported", path,
                   Printable(name), num_experts);
  }
  // These files lack settings that Ollama has in its code, such as RoPE's scaling.
  if (file.Has("gemma3.rope.local.freq_base") || file.Has("gemma3.vision.block_count")) {
    return Invalid(
        "{}: is Gemma 3 in Ollama's own layout, which is not supported. Use a file from "
        "llama.cpp's converter, as GGUF repositories on the hub have",
        path);
  }
  const auto* found = std::ranges::find(kGgufArchitectures, name, &GgufArchitecture::name);
  if (found != kGgufArchitectures.end()) return found;
  std::array<std::string_view, kGgufArchitectures.size()> names;
  std::ranges::transform(kGgufArchitectures, names.begin(), &GgufArchitecture::name);
  return Invalid(R"({}: general.architecture: "{}" is not supported (supported: {}))", path,
                 Printable(name), fmt::join(names, ", "));
}

}  // namespace cistern
