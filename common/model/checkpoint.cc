#include "common/model/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>

#include "common/json_file.h"
#include "common/model/families/family.h"
#include "common/model/formats/catalog.h"
#include "common/model/formats/other_layouts.h"
#include "common/model/spare_tensors.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

// Finds each weight part's tensor in a checkpoint, and tracks which tensors no part has claimed.
class Matcher {
 public:
  Matcher(const Family& family, const Catalog& catalog) : family_(family), catalog_(catalog) {}

  // A fine-tune may train the head apart from the table, and leave config.json saying "tied".
  absl::StatusOr<bool> HasHeadOfItsOwn() const {
    const Entry* table = Find(fmt::format("{}.weight", family_.tensors.embedding));
    const Entry* head = Find(HeadName());
    if (table == nullptr || head == nullptr) return false;
    ASSIGN_OR_RETURN(const bool same, AreSameTensor(catalog_, table->second, head->second));
    return !same;
  }

  // A tied table may be stored under the head's name, or under both.
  absl::Status Claim(const Weight& weight, bool is_tied, WeightPart& part) {
    const Entry* entry = Take(part.name);
    if (is_tied) {
      const Entry* head = Take(HeadName());
      if (entry == nullptr) entry = head;
    }
    if (entry == nullptr) {
      return Invalid("{}: tensor {} is missing", catalog_.source.string(), part.name);
    }
    const StoredTensor& tensor = entry->second.tensor;
    if (!tensor.format) {
      return Invalid("{} has type {}, which is not supported (supported: BF16, F16, F32)",
                     Describe(*entry), Printable(tensor.dtype_name));
    }
    std::vector<int64_t> shape = {part.tensor_rows};
    if (weight.kind == WeightKind::kMatrix) shape.push_back(weight.cols);
    if (weight.transposed) std::ranges::reverse(shape);
    if (tensor.shape != shape) {
      return Invalid("{} has shape [{}], but config.json implies [{}]", Describe(*entry),
                     fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
    }
    part.format = *tensor.format;
    part.file = entry->second.file;
    part.offset_bytes = tensor.offset_bytes + part.OffsetOf(part.first_tensor_row, 0);
    return absl::OkStatus();
  }

  // A tensor that is needed and was not claimed means that config.json describes some other model.
  absl::Status CheckWhatIsLeft(std::vector<std::string>& notices) const {
    constexpr size_t kMaxNamed = 4;
    std::vector<std::string> skipped;
    for (const Entry& entry : catalog_.entries) {
      if (taken_.contains(&entry)) continue;
      const SpareKind kind = KindOfSpare(entry.first, modules_, family_.buffers);
      if (kind == SpareKind::kSeparate) skipped.push_back(Printable(entry.first));
      if (kind != SpareKind::kNeeded) continue;
      return Invalid(
          "{} has no place in the model that config.json describes, and leaving it out could "
          "change the answers; use the config.json that was saved with these weights",
          Describe(entry));
    }
    if (skipped.empty()) return absl::OkStatus();
    const size_t num_named = std::min(skipped.size(), kMaxNamed);
    notices.push_back(fmt::format(
        "{}: skipping tensors that generating text does not use: {}{}", catalog_.source.string(),
        fmt::join(std::span(skipped).first(num_named), ", "),
        skipped.size() > num_named ? fmt::format(" and {} more", skipped.size() - num_named) : ""));
    return absl::OkStatus();
  }

 private:
  using Entry = decltype(Catalog::entries)::value_type;

  std::string HeadName() const { return fmt::format("{}.weight", family_.tensors.head); }

  // What a checkpoint may call the tensor, best first.
  std::vector<std::string> SpellingsOf(const std::string& name) const {
    std::vector<std::string> spellings = {name};
    for (const auto& [listed, stored] : family_.aliases) {
      if (name.starts_with(listed))
        spellings.push_back(std::string(stored) + name.substr(listed.size()));
    }
    return spellings;
  }

  // Null if the checkpoint has it under none of its names.
  const Entry* Find(const std::string& name) const {
    for (const std::string& spelling : SpellingsOf(name)) {
      const auto found = catalog_.entries.find(spelling);
      if (found != catalog_.entries.end()) return &*found;
    }
    return nullptr;
  }

  const Entry* Take(const std::string& name) {
    for (const std::string& spelling : SpellingsOf(name)) modules_.emplace(TopModuleOf(spelling));
    return *taken_.insert(Find(name)).first;
  }

  std::string Describe(const Entry& entry) const {
    return fmt::format("{}: tensor {}", catalog_.files[entry.second.file].string(),
                       Printable(entry.first));
  }

  const Family& family_;
  const Catalog& catalog_;
  std::set<const Entry*> taken_;
  std::set<std::string, std::less<>> modules_;  // The top modules of all that was asked for.
};

// Plain parts of a matrix that differ in format are all widened to f32, as vectors always are.
StorageFormat CommonFormatOf(const Weight& weight) {
  if (std::ranges::count(weight.parts, StorageFormat::kQuantized, &WeightPart::format) > 0) {
    return StorageFormat::kQuantized;
  }
  const StorageFormat first = weight.parts.front().format;
  const bool uniform = std::ranges::all_of(
      weight.parts, [first](const WeightPart& part) { return part.format == first; });
  return weight.kind == WeightKind::kMatrix && uniform ? first : StorageFormat::kF32;
}

StorageFormat ReadDeclaredFormat(const ConfigReader& config) {
  const std::string name = config.OneOf(config.Has("dtype") ? "dtype" : "torch_dtype",
                                        {"float32", "bfloat16", "float16"});
  if (name == "float32") return StorageFormat::kF32;
  return name == "bfloat16" ? StorageFormat::kBf16 : StorageFormat::kF16;
}

void RefuseWhatNoFamilyRuns(const ConfigReader& config) {
  if (config.Has("quantization_config")) {
    config.Refuse("quantization_config",
                  "quantised weights are not supported (supported: bfloat16, float16, float32); "
                  "use the model that they were made from");
  }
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
  ModelLayout layout;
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
  const StorageFormat declared_format = ReadDeclaredFormat(config);
  RETURN_IF_ERROR(WithContext(error, path.string()));

  layout.spec.family = family.model_type;
  layout.weights = ListWeights(layout.spec, family.tensors);
  for (Weight& weight : layout.weights) {
    for (WeightPart& part : weight.parts) part.format = declared_format;
    weight.format = CommonFormatOf(weight);
  }
  return Description{&family, std::move(layout), std::move(weights_file)};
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
  ASSIGN_OR_RETURN(auto described, ReadConfig(dir));
  return std::move(described.layout);
}

absl::StatusOr<ModelLayout> InspectModel(const fs::path& dir) {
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
  Matcher matcher(*described.family, catalog);
  if (layout.spec.tied_head) {
    ASSIGN_OR_RETURN(const bool is_untied, matcher.HasHeadOfItsOwn());
    layout.spec.tied_head = !is_untied;
    layout.weights = ListWeights(layout.spec, described.family->tensors);
  }
  for (Weight& weight : layout.weights) {
    const bool is_tied = weight.role == WeightRole::kEmbedding && layout.spec.tied_head;
    for (WeightPart& part : weight.parts) RETURN_IF_ERROR(matcher.Claim(weight, is_tied, part));
    weight.format = CommonFormatOf(weight);
  }
  RETURN_IF_ERROR(matcher.CheckWhatIsLeft(layout.notices));
  layout.files = std::move(catalog.files);
  return layout;
}

}  // namespace cistern
