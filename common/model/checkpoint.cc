#include "common/model/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "common/json_file.h"
#include "common/model/families/family.h"
#include "common/model/formats/catalog.h"
#include "common/model/formats/other_layouts.h"
#include "common/model/gguf/gguf_model.h"
#include "common/model/gguf/gguf_path.h"
#include "common/model/quantized/packed_matcher.h"
#include "common/model/tensor_matcher.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

DType ReadDeclaredType(const ConfigReader& config) {
  const std::string name = config.OneOf(config.Has("dtype") ? "dtype" : "torch_dtype",
                                        {"float32", "bfloat16", "float16"});
  if (name == "float32") return DType::kF32;
  return name == "bfloat16" ? DType::kBf16 : DType::kF16;
}

void RefuseWhatNoFamilyRuns(const ConfigReader& config) {
  if (config.Has("per_layer_config")) {
    config.Refuse("per_layer_config", "layers of different shapes are not supported");
  }
  config.RequireFlag("is_causal", true);
}

// Settings of other families and of other programs. Transformers ignores them silently.
void NoteSettingsNotApplied(const ConfigReader& config, const Family& family,
                            std::vector<std::string>& notices) {
  std::vector<std::string_view> fields = {"alibi",
                                          "attention_chunk_size",
                                          "attention_multiplier",
                                          "attn_logit_softcapping",
                                          "clip_qkv",
                                          "dual_chunk_attention_config",
                                          "embedding_multiplier",
                                          "final_logit_softcapping",
                                          "logit_scale",
                                          "logits_scaling",
                                          "no_rope_layers",
                                          "residual_multiplier",
                                          "rope_traditional",
                                          "scale_depth",
                                          "scale_emb"};
  if (!family.has_windows) fields.emplace_back("sliding_window");
  for (const std::string_view field : fields) {
    if (!config.IsSet(field)) continue;
    notices.push_back(
        fmt::format("config.json has {}, which a {} model does not use", field, family.model_type));
  }
}

// What config.json says.
struct Description {
  const Family* family;
  ModelLayout layout;  // Without its weights.
  DType declared_type;
  QuantConfig quant;
  std::string weights_file;  // Usually empty, as the usual names are looked for.
};

absl::StatusOr<Description> ReadConfig(const fs::path& dir) {
  RETURN_IF_ERROR(RefuseOtherLayouts(dir));
  const fs::path path = dir / "config.json";
  ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(path));
  absl::Status error;
  const ConfigReader config(json, &error);
  const Family& family = FindFamily(config);
  std::vector<std::string> notices;
  CheckArchitectures(config, family, notices);
  RefuseWhatNoFamilyRuns(config);
  RefuseWhatNoFamilyRuns(config.Object("text_config"));
  NoteSettingsNotApplied(config, family, notices);
  ModelLayout layout{.spec = family.read_spec(config), .notices = std::move(notices)};
  std::string weights_file = config.Text("transformers_weights");
  const DType declared_type = ReadDeclaredType(config);
  ASSIGN_OR_RETURN(QuantConfig quant, ReadQuantConfig(dir, config, declared_type));
  RETURN_IF_ERROR(WithContext(error, path.string()));

  layout.spec.family = family.model_type;
  return Description{&family, std::move(layout), declared_type, std::move(quant),
                     std::move(weights_file)};
}

}  // namespace

bool AllMatricesAre(StorageFormat format, const ModelLayout& model) {
  return std::ranges::all_of(model.weights, [format](const Weight& weight) {
    return weight.kind != WeightKind::kMatrix || weight.format == format;
  });
}

bool HasQuantizedMatrix(const ModelLayout& model) {
  return std::ranges::count(model.weights, StorageFormat::kQuantized, &Weight::format) > 0;
}

absl::StatusOr<ModelLayout> InspectModelConfig(const fs::path& dir) {
  ASSIGN_OR_RETURN(const auto gguf, FindGguf(dir));
  if (gguf) return InspectGguf(*gguf, GgufExtent::kHeaders);
  ASSIGN_OR_RETURN(auto described, ReadConfig(dir));
  const Family& family = *described.family;
  ModelLayout layout = std::move(described.layout);
  ASSIGN_OR_RETURN(const bool has_packed_head, ExpectsPackedHead(described.quant, family));
  if (has_packed_head) layout.spec.tied_head = false;
  layout.weights = ListWeights(layout.spec, family.tensors);
  for (Weight& weight : layout.weights) {
    for (WeightPart& part : weight.parts) part.format = StorageFormatOf(described.declared_type);
    RETURN_IF_ERROR(ExpectPacked(described.quant, family, weight));
    weight.format = CommonFormatOf(weight);
  }
  return layout;
}

absl::StatusOr<ModelLayout> InspectModel(const fs::path& dir) {
  ASSIGN_OR_RETURN(const auto gguf, FindGguf(dir));
  if (gguf) return InspectGguf(*gguf, GgufExtent::kWhole);
  ASSIGN_OR_RETURN(auto described, ReadConfig(dir));
  ASSIGN_OR_RETURN(Catalog catalog, ListTensors(dir));
  if (!described.weights_file.empty() && described.weights_file != catalog.source.filename()) {
    return Invalid(
        "{}: transformers_weights names {}, but the weights would be read from {}; give the right "
        "file that name, and remove the field",
        (dir / "config.json").string(), Printable(described.weights_file),
        catalog.source.filename().string());
  }
  ModelLayout layout = std::move(described.layout);
  layout.notices.insert(layout.notices.end(), catalog.notices.begin(), catalog.notices.end());
  TensorMatcher matcher(*described.family, catalog);
  PackedMatcher packed(described.quant, *described.family, catalog, matcher);
  if (layout.spec.tied_head) {
    ASSIGN_OR_RETURN(const bool is_untied, matcher.HasHeadOfItsOwn());
    layout.spec.tied_head = !is_untied && !packed.HasHeadOfItsOwn();
  }
  layout.weights = ListWeights(layout.spec, described.family->tensors);
  for (Weight& weight : layout.weights) {
    const bool is_tied = weight.role == WeightRole::kEmbedding && layout.spec.tied_head;
    for (WeightPart& part : weight.parts) {
      ASSIGN_OR_RETURN(const bool is_packed, packed.Claim(weight, part));
      if (!is_packed) RETURN_IF_ERROR(matcher.Claim(weight, is_tied, part));
    }
    weight.format = CommonFormatOf(weight);
  }
  RETURN_IF_ERROR(packed.SkipExtras(layout.notices));
  RETURN_IF_ERROR(matcher.CheckWhatIsLeft(layout.notices));
  layout.files = std::move(catalog.files);
  return layout;
}

}  // namespace cistern
