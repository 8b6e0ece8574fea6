#include "common/model/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "common/json_file.h"
#include "common/model/families/family.h"
#include "common/model/formats/catalog.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHeadTensor = "lm_head.weight";

// Moves the part's tensor out of the catalog, and records where it is.
absl::Status Claim(const Weight& weight, WeightPart& part, Catalog& catalog) {
  const auto node = catalog.entries.extract(part.name);
  if (!node) return Invalid("{}: tensor {} is missing", catalog.source.string(), part.name);
  const auto& [file, tensor] = node.mapped();
  const std::string path = catalog.files[file].string();
  if (!tensor.dtype) {
    return Invalid("{}: tensor {} has type {}, which is not supported (supported: BF16, F16, F32)",
                   path, part.name, Printable(tensor.dtype_name));
  }
  std::vector<int64_t> shape = {part.rows};
  if (weight.kind == WeightKind::kMatrix) shape.push_back(weight.cols);
  if (tensor.shape != shape) {
    return Invalid("{}: tensor {} has shape [{}], but config.json implies [{}]", path, part.name,
                   fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
  }
  part.dtype = *tensor.dtype;
  part.file = file;
  part.offset_bytes = tensor.offset_bytes;
  return absl::OkStatus();
}

// A tied table may be stored under either of its names, or under both.
void DropTiedCopy(const std::string& embedding_name, Catalog& catalog) {
  if (auto head = catalog.entries.extract(kHeadTensor)) {
    catalog.entries.try_emplace(embedding_name, std::move(head.mapped()));
  }
}

DType TypeInMemory(const Weight& weight) {
  const DType first = weight.parts.front().dtype;
  const bool uniform = std::ranges::all_of(
      weight.parts, [first](const WeightPart& part) { return part.dtype == first; });
  return weight.kind == WeightKind::kMatrix && uniform ? first : DType::kF32;
}

// A tensor that nothing claimed means that config.json describes some other model.
absl::Status CheckNothingIsLeft(const Catalog& catalog) {
  for (const auto& [name, entry] : catalog.entries) {
    // Old checkpoints store RoPE's tables, which follow from config.json.
    if (name.find(".rotary_emb.") != std::string::npos) continue;
    return Invalid("{}: tensor {} has no place in the model that config.json describes",
                   catalog.files[entry.file].string(), Printable(name));
  }
  return absl::OkStatus();
}

DType ReadDeclaredType(const ConfigReader& config) {
  const std::string name = config.OneOf(config.Has("dtype") ? "dtype" : "torch_dtype",
                                        {"float32", "bfloat16", "float16"});
  if (name == "float32") return DType::kF32;
  return name == "bfloat16" ? DType::kBf16 : DType::kF16;
}

}  // namespace

absl::StatusOr<ModelLayout> InspectModelConfig(const fs::path& dir) {
  const fs::path path = dir / "config.json";
  ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(path));
  absl::Status error;
  const ConfigReader config(json, &error);
  const Family& family = FindFamily(config);
  if (config.Has("quantization_config")) {
    config.Refuse("quantization_config",
                  "quantised weights are not supported (supported: bfloat16, float16, float32)");
  }
  ModelLayout layout{.spec = family.read_spec(config)};
  const DType declared_type = ReadDeclaredType(config);
  RETURN_IF_ERROR(WithContext(error, path.string()));

  layout.spec.family = family.model_type;
  layout.weights = family.list_weights(layout.spec);
  for (Weight& weight : layout.weights) {
    for (WeightPart& part : weight.parts) part.dtype = declared_type;
    weight.dtype = TypeInMemory(weight);
  }
  return layout;
}

absl::StatusOr<ModelLayout> InspectModel(const fs::path& dir) {
  ASSIGN_OR_RETURN(ModelLayout layout, InspectModelConfig(dir));
  ASSIGN_OR_RETURN(Catalog catalog, ListTensors(dir));
  for (Weight& weight : layout.weights) {
    if (weight.role == WeightRole::kEmbedding && layout.spec.tied_head) {
      DropTiedCopy(weight.parts.front().name, catalog);
    }
    for (WeightPart& part : weight.parts) RETURN_IF_ERROR(Claim(weight, part, catalog));
    weight.dtype = TypeInMemory(weight);
  }
  RETURN_IF_ERROR(CheckNothingIsLeft(catalog));
  layout.files = std::move(catalog.files);
  return layout;
}

}  // namespace cistern
