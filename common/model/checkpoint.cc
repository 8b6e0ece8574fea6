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

namespace cistern {
namespace {

namespace fs = std::filesystem;

// Gives each part of a model's weights its place in a checkpoint, and keeps track of what is left.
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
    if (!tensor.dtype) {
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
    part.dtype = *tensor.dtype;
    part.file = entry->second.file;
    part.offset_bytes = tensor.offset_bytes + part.OffsetOf(part.first_tensor_row, 0);
    return absl::OkStatus();
  }

  // A tensor that nothing claimed means that config.json describes some other model.
  absl::Status CheckNothingIsLeft() const {
    for (const Entry& entry : catalog_.entries) {
      const auto has = [&](std::string_view text) {
        return entry.first.find(text) != std::string::npos;
      };
      // Old checkpoints store RoPE's tables, which follow from config.json.
      if (taken_.contains(&entry) || has(".rotary_emb.")) continue;
      if (std::ranges::any_of(family_.unused, has)) continue;
      return Invalid("{} has no place in the model that config.json describes", Describe(entry));
    }
    return absl::OkStatus();
  }

 private:
  using Entry = decltype(Catalog::entries)::value_type;

  std::string HeadName() const { return fmt::format("{}.weight", family_.tensors.head); }

  // Null if the checkpoint has it under none of its names.
  const Entry* Find(const std::string& name) const {
    auto found = catalog_.entries.find(name);
    for (const auto& [listed, stored] : family_.aliases) {
      if (found != catalog_.entries.end() || !name.starts_with(listed)) continue;
      found = catalog_.entries.find(std::string(stored) + name.substr(listed.size()));
    }
    return found == catalog_.entries.end() ? nullptr : &*found;
  }

  const Entry* Take(const std::string& name) { return *taken_.insert(Find(name)).first; }

  std::string Describe(const Entry& entry) const {
    return fmt::format("{}: tensor {}", catalog_.files[entry.second.file].string(),
                       Printable(entry.first));
  }

  const Family& family_;
  const Catalog& catalog_;
  std::set<const Entry*> taken_;
};

DType TypeInMemory(const Weight& weight) {
  const DType first = weight.parts.front().dtype;
  const bool uniform = std::ranges::all_of(
      weight.parts, [first](const WeightPart& part) { return part.dtype == first; });
  return weight.kind == WeightKind::kMatrix && uniform ? first : DType::kF32;
}

DType ReadDeclaredType(const ConfigReader& config) {
  const std::string name = config.OneOf(config.Has("dtype") ? "dtype" : "torch_dtype",
                                        {"float32", "bfloat16", "float16"});
  if (name == "float32") return DType::kF32;
  return name == "bfloat16" ? DType::kBf16 : DType::kF16;
}

void RefuseWhatNoFamilyRuns(const ConfigReader& config) {
  if (config.Has("quantization_config")) {
    config.Refuse("quantization_config",
                  "quantised weights are not supported (supported: bfloat16, float16, float32)");
  }
  if (config.Has("per_layer_config")) {
    config.Refuse("per_layer_config", "layers of different shapes are not supported");
  }
  config.RequireFlag("is_causal", true);
}

absl::StatusOr<std::pair<const Family*, ModelLayout>> ReadConfig(const fs::path& dir) {
  const fs::path path = dir / "config.json";
  ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(path));
  absl::Status error;
  const ConfigReader config(json, &error);
  const Family& family = FindFamily(config);
  RefuseWhatNoFamilyRuns(config);
  ModelLayout layout{.spec = family.read_spec(config)};
  const DType declared_type = ReadDeclaredType(config);
  RETURN_IF_ERROR(WithContext(error, path.string()));

  layout.spec.family = family.model_type;
  layout.weights = ListWeights(layout.spec, family.tensors);
  for (Weight& weight : layout.weights) {
    for (WeightPart& part : weight.parts) part.dtype = declared_type;
    weight.dtype = TypeInMemory(weight);
  }
  return std::pair(&family, std::move(layout));
}

}  // namespace

bool AllMatricesAre(DType dtype, const ModelLayout& model) {
  return std::ranges::all_of(model.weights, [dtype](const Weight& weight) {
    return weight.kind != WeightKind::kMatrix || weight.dtype == dtype;
  });
}

absl::StatusOr<ModelLayout> InspectModelConfig(const fs::path& dir) {
  ASSIGN_OR_RETURN(auto described, ReadConfig(dir));
  return std::move(described.second);
}

absl::StatusOr<ModelLayout> InspectModel(const fs::path& dir) {
  ASSIGN_OR_RETURN(auto described, ReadConfig(dir));
  ASSIGN_OR_RETURN(Catalog catalog, ListTensors(dir));
  ModelLayout layout = std::move(described.second);
  Matcher matcher(*described.first, catalog);
  if (layout.spec.tied_head) {
    ASSIGN_OR_RETURN(const bool is_untied, matcher.HasHeadOfItsOwn());
    layout.spec.tied_head = !is_untied;
    layout.weights = ListWeights(layout.spec, described.first->tensors);
  }
  for (Weight& weight : layout.weights) {
    const bool is_tied = weight.role == WeightRole::kEmbedding && layout.spec.tied_head;
    for (WeightPart& part : weight.parts) RETURN_IF_ERROR(matcher.Claim(weight, is_tied, part));
    weight.dtype = TypeInMemory(weight);
  }
  RETURN_IF_ERROR(matcher.CheckNothingIsLeft());
  layout.files = std::move(catalog.files);
  return layout;
}

}  // namespace cistern
