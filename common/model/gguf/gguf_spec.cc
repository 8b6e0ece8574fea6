#include "common/model/gguf/gguf_spec.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "common/model/formats/stored_tensor.h"

namespace cistern {
namespace {

constexpr std::string_view kOriginalContextKey = "rope.scaling.original_context_length";

// A family's message names fields of config.json, and these are the keys that they came from.
constexpr auto kKeysOfFields = std::to_array<std::pair<const char*, const char*>>({
    {"head_dim", "attention.key_length"},
    {"hidden_size", "embedding_length"},
    {"intermediate_size", "feed_forward_length"},
    {"layer_norm_epsilon", "attention.layer_norm_epsilon"},
    {"layer_types", "attention.sliding_window_pattern"},
    {"max_position_embeddings", "context_length"},
    {"model_max_length", "context_length"},
    {"n_embd", "embedding_length"},
    {"n_head", "attention.head_count"},
    {"n_inner", "feed_forward_length"},
    {"num_attention_heads", "attention.head_count"},
    {"num_hidden_layers", "block_count"},
    {"num_key_value_heads", "attention.head_count_kv"},
    {"partial_rotary_factor", "rope.dimension_count"},
    {"rms_norm_eps", "attention.layer_norm_rms_epsilon"},
    {"rope_local_base_freq", "rope.freq_base_swa"},
    {"rope_scaling.attention_factor", "rope.scaling.attn_factor"},
    {"rope_scaling.beta_", "rope.scaling.yarn_beta_"},
    {"rope_scaling.factor", "rope.scaling.factor"},
    {"rope_scaling.original_max_position_embeddings", kOriginalContextKey.data()},
    {"rope_scaling.rope_theta", "rope.freq_base"},
    {"rope_theta", "rope.freq_base"},
    {"sliding_window", "attention.sliding_window"},
    {"vocab_size", "vocab_size"},
});

// Writes the config.json that says what a file's metadata does. The family checks its ranges.
class ConfigTranslator {
 public:
  ConfigTranslator(const GgufParts& parts, const GgufArchitecture& architecture)
      : parts_(parts), architecture_(architecture), settings_(parts.first(), architecture.name) {}

  absl::StatusOr<ModelSpec> ReadSpec() && {
    AddSizes();
    if (architecture_.has_rope) {
      config_["rms_norm_eps"] = settings_.Number("attention.layer_norm_rms_epsilon");
      AddRope();
    } else {
      RefuseRopeTensors();
    }
    architecture_.add_fields(settings_, config_);
    if (!settings_.Flag("attention.causal", true)) {
      settings_.Refuse("attention.causal", "is false, so this model does not generate text");
    }
    if (settings_.Integer("pooling_type", 0) != 0) {
      settings_.Refuse("pooling_type",
                       "marks an embedding or reranking model, which is not supported");
    }
    // Converters copy either epsilon from config.json, whichever kind of norm the model has.
    settings_.Number("attention.layer_norm_epsilon", 0);
    settings_.Number("attention.layer_norm_rms_epsilon", 0);
    settings_.Text("tensor_data_layout", "");  // A note on where the weights came from.
    RETURN_IF_ERROR(settings_.Finish());

    absl::Status error;
    ModelSpec spec = architecture_.family->read_spec(ConfigReader(config_, &error));
    if (error.ok()) return spec;
    std::vector<std::pair<std::string, std::string>> names;
    names.reserve(kKeysOfFields.size());
    for (const auto& [field, key] : kKeysOfFields) names.emplace_back(field, settings_.KeyOf(key));
    return Invalid("{}: {}", parts_.first().path().string(),
                   absl::StrReplaceAll(error.message(), names));
  }

 private:
  void AddSizes() {
    const int64_t hidden_size = settings_.Integer("embedding_length");
    const int64_t num_heads = settings_.Integer("attention.head_count");
    const int64_t usual_head_size = hidden_size / std::max<int64_t>(num_heads, 1);
    head_size_ = settings_.Integer("attention.key_length", usual_head_size);
    if (settings_.Integer("attention.value_length", usual_head_size) != head_size_) {
      settings_.Refuse("attention.value_length", "must be the same as the keys' length");
    }
    config_["hidden_size"] = hidden_size;
    config_["num_attention_heads"] = num_heads;
    config_["num_key_value_heads"] = settings_.Integer("attention.head_count_kv", num_heads);
    config_["head_dim"] = head_size_;
    config_["intermediate_size"] = settings_.Integer("feed_forward_length");
    config_["num_hidden_layers"] = settings_.Integer("block_count");
    config_["max_position_embeddings"] = settings_.Integer("context_length");
    config_["tie_word_embeddings"] = architecture_.may_be_tied && !Has("output.weight");

    // Converters trim or pad the table, and do not always say so in this key.
    settings_.Integer("vocab_size", 0);
    const absl::StatusOr<const GgufParts::Entry*> table = parts_.Get("token_embd.weight");
    settings_.Fail(table.status());
    const bool has_rows = table.ok() && !(*table)->tensor.shape.empty();
    config_["vocab_size"] = has_rows ? (*table)->tensor.shape.front() : 1;
  }

  void AddRope() {
    config_["rope_theta"] = settings_.Number("rope.freq_base", 10000);
    rotated_size_ = settings_.Integer("rope.dimension_count", head_size_);
    if (rotated_size_ != head_size_) {
      if (architecture_.family != &kPhi3) {
        settings_.Refuse("rope.dimension_count", "must be the size of a head");
      }
      // The half keeps the product from rounding down to one less.
      config_["partial_rotary_factor"] =
          (static_cast<double>(rotated_size_) + 0.5) / static_cast<double>(head_size_);
    }

    settings_.Flag("rope.scaling.finetuned", false);  // Only a note.
    original_context_ = settings_.Integer(kOriginalContextKey, 0);
    if (original_context_ == 0) original_context_ = config_["max_position_embeddings"];
    const std::string type = settings_.Text("rope.scaling.type", "linear");
    double factor =
        settings_.Number("rope.scaling.factor", settings_.Number("rope.scale_linear", 0));
    if (factor == 0 || type == "none") factor = 1;

    const bool is_long_rope = type == "longrope" || Has(kGgufShortFactors) || Has(kGgufLongFactors);
    if (type != "none" && type != "linear" && type != "yarn" && type != "longrope") {
      settings_.Refuse(
          "rope.scaling.type",
          fmt::format(R"("{}" is not supported (supported: none, linear, yarn, longrope))",
                      Printable(type)));
    } else if (is_long_rope || Has(kGgufRopeFactors)) {
      if (factor != 1)
        settings_.Refuse("rope.scaling.factor", "cannot be combined with a tensor of factors");
      AddFactorsByPair(is_long_rope);
    } else if (type == "yarn") {
      AddYarn(factor);
    } else if (factor != 1) {
      config_["rope_scaling"] = {{"rope_type", "linear"}, {"factor", factor}};
    }
    if (!is_long_rope) settings_.Require("rope.scaling.attn_factor", 1);
  }

  void AddYarn(double factor) {
    settings_.Require("rope.scaling.yarn_ext_factor", 1);
    CheckYarnAttentionFactor(factor);
    config_["rope_scaling"] = {{"rope_type", "yarn"},
                               {"factor", factor},
                               {"original_max_position_embeddings", original_context_},
                               {"beta_fast", settings_.Number("rope.scaling.yarn_beta_fast", 32)},
                               {"beta_slow", settings_.Number("rope.scaling.yarn_beta_slow", 1)},
                               {"truncate", settings_.Flag("rope.scaling.yarn_truncate", true)}};
  }

  // The converter copies attention_factor or attn_factor into this key. transformers applies the
  // first and ignores the second, and the file does not say which it was. So two known values pass:
  // YaRN's usual magnitude, and its inverse, which is DeepSeek-R1-0528-Qwen3-8B's attn_factor.
  void CheckYarnAttentionFactor(double factor) {
    constexpr std::string_view kKey = "rope.scaling.yarn_attn_factor";
    constexpr double kRounding = 1e-4;
    const double usual = 1 + (0.1 * std::log(std::max(factor, 1.0)));
    const double given = settings_.Number(kKey, usual);
    if (std::abs(given - usual) < kRounding || std::abs(given - (1 / usual)) < kRounding) return;
    settings_.Refuse(
        kKey, fmt::format("is {:g}, but only {:g} and its inverse are supported", given, usual));
  }

  // Llama 3's scaling comes as one list of factors, which is a LongRoPE whose two lists are equal.
  void AddFactorsByPair(bool is_long_rope) {
    nlohmann::json& scaling = config_["rope_scaling"] = {{"rope_type", "longrope"}};
    if (!is_long_rope) {
      scaling["short_factor"] = scaling["long_factor"] = ReadFactors(kGgufRopeFactors);
      scaling["attention_factor"] = 1;
      return;
    }
    if (Has(kGgufRopeFactors)) RefuseTensor(kGgufRopeFactors, "cannot be combined with LongRoPE");
    scaling["short_factor"] = ReadFactors(kGgufShortFactors);
    scaling["long_factor"] = ReadFactors(kGgufLongFactors);
    scaling["attention_factor"] = settings_.Number("rope.scaling.attn_factor", 1);
    scaling["original_max_position_embeddings"] = original_context_;
  }

  std::vector<float> ReadFactors(const std::string& name) {
    constexpr int64_t kMaxPairs = 1024;
    const absl::StatusOr<const GgufParts::Entry*> entry = parts_.Get(name);
    settings_.Fail(entry.status());
    if (!entry.ok()) return {};
    const GgufTensor& tensor = (*entry)->tensor;
    const int64_t num_pairs = std::clamp<int64_t>(rotated_size_ / 2, 0, kMaxPairs);
    if (tensor.type->name != "F32" || tensor.shape != std::vector{num_pairs}) {
      RefuseTensor(name, fmt::format("must be {} numbers of type F32", num_pairs));
      return {};
    }
    std::vector<float> factors(num_pairs, 1);
    if (parts_.extent == GgufExtent::kWhole) {
      settings_.Fail(parts_.files[(*entry)->file].input().Read(
          tensor.offset_bytes, std::as_writable_bytes(std::span(factors))));
    }
    if (!std::ranges::all_of(factors, [](float each) { return std::isnormal(each) && each > 0; })) {
      RefuseTensor(name, "has a factor that is not a positive number");
    }
    return factors;
  }

  void RefuseRopeTensors() {
    for (const char* name : kGgufRopeTensors) {
      if (Has(name)) RefuseTensor(name, "is for RoPE, which this architecture does not use");
    }
  }

  bool Has(std::string_view tensor) const { return parts_.tensors.contains(tensor); }

  void RefuseTensor(const std::string& name, std::string_view reason) {
    settings_.Fail(Invalid("{} {}", parts_.Describe(name), reason));
  }

  const GgufParts& parts_;
  const GgufArchitecture& architecture_;
  GgufSettings settings_;
  nlohmann::json config_;
  int64_t head_size_ = 0;
  int64_t rotated_size_ = 0;
  int64_t original_context_ = 0;
};

}  // namespace

absl::StatusOr<ModelSpec> ReadGgufSpec(const GgufParts& parts,
                                       const GgufArchitecture& architecture) {
  ASSIGN_OR_RETURN(ModelSpec spec, ConfigTranslator(parts, architecture).ReadSpec());
  spec.family = architecture.family->model_type;

  // No key says whether there are biases.
  const auto has_bias = [&parts](std::string_view module) {
    return parts.tensors.contains(fmt::format("blk.0.{}.bias", module));
  };
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.qkv_bias |= has_bias("attn_q") || has_bias("attn_qkv");
    layer.mixer.out_bias |= has_bias("attn_output");
    layer.feed_forward.bias |= has_bias("ffn_up");
  }
  return spec;
}

}  // namespace cistern
