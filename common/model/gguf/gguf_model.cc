#include "common/model/gguf/gguf_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "common/model/formats/stored_tensor.h"
#include "common/model/gguf/architectures.h"
#include "common/model/gguf/block_tensor.h"
#include "common/model/gguf/gguf_spec.h"
#include "common/model/tensor_matcher.h"

namespace cistern {
namespace {

struct PlainGgufType {
  std::string_view name;
  StorageFormat format;
};

constexpr auto kPlainGgufTypes = std::to_array<PlainGgufType>(
    {{"F32", StorageFormat::kF32}, {"F16", StorageFormat::kF16}, {"BF16", StorageFormat::kBf16}});

// Every architecture has the same names. The converter has already transposed GPT-2's matrices,
// added one to Gemma's norms, and separated InternLM2's queries, keys and values.
TensorScheme SchemeOfGguf(const GgufParts& parts, const GgufArchitecture& architecture) {
  const bool is_stacked = parts.tensors.contains("blk.0.attn_qkv.weight");
  return {.embedding = "token_embd",
          .positions = "position_embd",
          .final_norm = "output_norm",
          .head = "output",
          .layers = "blk",
          .attention_norm = "attn_norm",
          .queries = is_stacked ? "attn_qkv" : "attn_q",
          .keys = is_stacked ? "attn_qkv" : "attn_k",
          .values = is_stacked ? "attn_qkv" : "attn_v",
          .query_norm = "attn_q_norm",
          .key_norm = "attn_k_norm",
          .attention_out = "attn_output",
          .attention_out_norm = "post_attention_norm",
          .mlp_norm = "ffn_norm",
          .gate = architecture.stacks_gate_and_up ? "ffn_up" : "ffn_gate",
          .up = "ffn_up",
          .down = "ffn_down",
          .down_norm = "post_ffw_norm"};
}

std::string SupportedGgufTypes(WeightKind kind) {
  std::vector<std::string_view> names;
  names.reserve(kPlainGgufTypes.size() + GgufBlockTypes().size());
  for (const PlainGgufType& type : kPlainGgufTypes) names.push_back(type.name);
  if (kind == WeightKind::kMatrix) {
    for (const GgufBlockType& type : GgufBlockTypes()) names.push_back(type.name);
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

absl::Status PlaceGgufPart(const GgufParts& parts, const Weight& weight, int interleaved_head_size,
                           WeightPart& part) {
  ASSIGN_OR_RETURN(const GgufParts::Entry* entry, parts.Get(part.name));
  const GgufTensor& tensor = entry->tensor;
  std::vector<int64_t> shape = {part.tensor_rows};
  if (weight.kind == WeightKind::kMatrix) shape.push_back(weight.cols);
  if (tensor.shape != shape) {
    return Invalid("{} has shape [{}], but the metadata implies [{}]", parts.Describe(part.name),
                   fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
  }
  part.file = entry->file;

  const auto* plain = std::ranges::find(kPlainGgufTypes, tensor.type->name, &PlainGgufType::name);
  if (plain != kPlainGgufTypes.end()) {
    part.format = plain->format;
    part.offset_bytes = tensor.offset_bytes + part.OffsetOf(part.first_tensor_row, 0);
    part.interleaved_head_size = interleaved_head_size;
    return absl::OkStatus();
  }
  const std::span<const GgufBlockType> types = GgufBlockTypes();
  const auto type = std::ranges::find(types, tensor.type->name, &GgufBlockType::name);
  if (type == types.end() || weight.kind != WeightKind::kMatrix) {
    return Invalid("{} has type {}, which is not supported (supported: {})",
                   parts.Describe(part.name), tensor.type->name, SupportedGgufTypes(weight.kind));
  }
  part.format = StorageFormat::kQuantized;
  part.quantized =
      std::make_shared<GgufBlockTensor>(*type, entry->file, tensor, interleaved_head_size);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelLayout> InspectGguf(const std::filesystem::path& first, GgufExtent extent) {
  ASSIGN_OR_RETURN(const GgufParts parts, GgufParts::Open(first, extent));
  ASSIGN_OR_RETURN(const GgufArchitecture* architecture, FindArchitecture(parts.first()));
  ModelLayout layout;
  ASSIGN_OR_RETURN(layout.spec, ReadGgufSpec(parts, *architecture));
  layout.weights = ListWeights(layout.spec, SchemeOfGguf(parts, *architecture));

  std::set<std::string_view> used(kGgufRopeTensors.begin(), kGgufRopeTensors.end());
  for (Weight& weight : layout.weights) {
    for (WeightPart& part : weight.parts) {
      const bool is_query_or_key = weight.role == WeightRole::kQkv && &part != &weight.parts.back();
      const int head_size = layout.spec.layers[weight.layer].mixer.head_size;
      RETURN_IF_ERROR(PlaceGgufPart(
          parts, weight, architecture->interleaves_heads && is_query_or_key ? head_size : 0, part));
      used.insert(part.name);
    }
    weight.format = CommonFormatOf(weight);
  }
  for (const auto& [name, entry] : parts.tensors) {
    if (used.contains(name)) continue;
    return Invalid(
        "{} has no place in the {} model that the metadata describes, and leaving it out could "
        "change the answers",
        parts.Describe(name), architecture->name);
  }
  if (extent == GgufExtent::kWhole) layout.files = parts.Paths();
  return layout;
}

absl::StatusOr<std::string> SettingsOfGguf(const std::filesystem::path& first,
                                           const ModelSpec& spec) {
  ASSIGN_OR_RETURN(const GgufFile file, GgufFile::Open(first));
  ASSIGN_OR_RETURN(const GgufArchitecture* architecture, FindArchitecture(file));
  const std::string prefix = fmt::format("{}.", architecture->name);
  std::string settings;
  for (const auto& [key, value] : file.header().values) {
    if (!key.starts_with(prefix)) continue;
    std::string bytes(std::min(value.size_bytes, 8 * kKiB), '\0');  // Holds a value for each layer.
    RETURN_IF_ERROR(
        file.input().Read(value.offset_bytes, std::as_writable_bytes(std::span(bytes))));
    settings += fmt::format("{} {} {}", key, bytes.size(), bytes);
  }
  for (const RopeSpec& rope : spec.ropes) {
    for (const std::vector<float>* factors : {&rope.short_factors, &rope.long_factors}) {
      settings += fmt::format("[{:a}]", fmt::join(*factors, " "));
    }
  }
  return settings;
}

}  // namespace cistern
