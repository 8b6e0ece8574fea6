#include "common/model/quantized/packed_matcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "common/model/quantized/packed_module.h"

namespace cistern {
namespace {

// The last parts of the names of scales that were calibrated for activations or the KV cache.
constexpr auto kStaticScales = std::to_array<std::string_view>(
    {"act_scale", "activation_scale", "input_scale", "input_scale_ub", "input_zero_point",
     "k_scale", "k_zero_point", "kv_scale", "output_scale", "output_zero_point", "prob_scale",
     "q_scale", "q_zero_point", "v_scale", "v_zero_point"});

class ExpectedTensor final : public QuantizedTensor {
 public:
  using QuantizedTensor::QuantizedTensor;

  absl::Status ReadRows(std::span<const InputFile> /*files*/, int /*first_row*/,
                        std::span<std::byte> /*out*/) const override {
    return absl::FailedPreconditionError("the checkpoint's weights have not been inspected");
  }
};

std::string ModuleNameOf(const WeightPart& part) {
  return part.name.substr(0, part.name.rfind('.'));
}

Module ModuleOf(const Family& family, const Weight& weight, const WeightPart& part) {
  Module module = {.class_name = weight.transposed ? "Conv1D" : "Linear",
                   .is_head = weight.role == WeightRole::kHead};
  if (weight.role == WeightRole::kEmbedding) module.class_name = "Embedding";
  module.names = SpellingsOf(family, ModuleNameOf(part));
  return module;
}

bool MayBePacked(const Weight& weight) {
  return weight.kind == WeightKind::kMatrix && weight.role != WeightRole::kPositions;
}

absl::Status CheckCanRun(const QuantConfig& quant, const PackScheme& scheme, const Weight& weight,
                         const WeightPart& part) {
  const auto refuse = [&](std::string_view what) {
    return Invalid("{}: {} is quantised, which is not supported for {}", quant.source.string(),
                   ModuleNameOf(part), what);
  };
  if (weight.cols % kQuantRun != 0) {
    return refuse(
        fmt::format("{} columns, as that is not a multiple of {}", weight.cols, kQuantRun));
  }
  if (weight.transposed && !scheme.is_transposed())
    return refuse("a Conv1D, except by AWQ or GPTQ");
  if (weight.role == WeightRole::kEmbedding && scheme.is_transposed()) {
    return refuse("an embedding by AWQ or GPTQ");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ExpectPacked(const QuantConfig& quant, const Family& family, Weight& weight) {
  if (!MayBePacked(weight)) return absl::OkStatus();
  std::map<std::string, std::shared_ptr<const QuantizedTensor>> tensors;
  for (WeightPart& part : weight.parts) {
    ASSIGN_OR_RETURN(const std::optional<PackScheme> scheme,
                     quant.ExpectedSchemeOf(ModuleOf(family, weight, part)));
    if (!scheme) continue;
    RETURN_IF_ERROR(CheckCanRun(quant, *scheme, weight, part));
    part.format = StorageFormat::kQuantized;
    part.quantized =
        tensors.emplace(part.name, std::make_shared<ExpectedTensor>(scheme->TraitsFor(weight.cols)))
            .first->second;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ExpectsPackedHead(const QuantConfig& quant, const Family& family) {
  const WeightPart part = {.name = fmt::format("{}.weight", family.tensors.head)};
  ASSIGN_OR_RETURN(const std::optional<PackScheme> scheme,
                   quant.ExpectedSchemeOf(ModuleOf(family, {.role = WeightRole::kHead}, part)));
  return scheme.has_value();
}

bool PackedMatcher::HasHeadOfItsOwn() const {
  const std::string head(family_.tensors.head);
  return IsPackedModule(matcher_, head) ||
         (IsPackedModule(matcher_, std::string(family_.tensors.embedding)) &&
          matcher_.Find(head + ".weight") != nullptr);
}

absl::StatusOr<bool> PackedMatcher::Claim(const Weight& weight, WeightPart& part) {
  const std::string module = ModuleNameOf(part);
  if (!MayBePacked(weight) || !IsPackedModule(matcher_, module)) return false;
  std::shared_ptr<const QuantizedTensor>& tensor = modules_[module];
  if (tensor == nullptr) {
    ASSIGN_OR_RETURN(tensor, ClaimModule(weight, part));
  }
  part.format = StorageFormat::kQuantized;
  part.quantized = tensor;
  return true;
}

absl::StatusOr<std::shared_ptr<const QuantizedTensor>> PackedMatcher::ClaimModule(
    const Weight& weight, const WeightPart& part) {
  const std::string module = ModuleNameOf(part);
  ASSIGN_OR_RETURN(const std::optional<PackScheme> scheme,
                   quant_.SchemeOf(ModuleOf(family_, weight, part)));
  if (!scheme) {
    return Invalid(
        "{}: {} is quantised, but {}; use the settings that were saved with these weights",
        catalog_.source.string(), module,
        quant_.source.empty()
            ? "config.json has no quantization_config"
            : fmt::format("{} does not say how", quant_.source.filename().string()));
  }
  RETURN_IF_ERROR(CheckCanRun(quant_, *scheme, weight, part));
  if (files_.empty()) {
    ASSIGN_OR_RETURN(files_, InputFile::OpenAll(catalog_.files));
  }
  ASSIGN_OR_RETURN(auto tensor, ClaimPackedModule(matcher_, files_, module, *scheme,
                                                  part.tensor_rows, weight.cols));
  if (weight.role == WeightRole::kEmbedding && tensor->traits().has_scattered_spans) {
    return Invalid(
        "{}: {} is quantised in activation order, which is not supported for an embedding",
        catalog_.source.string(), module);
  }
  return tensor;
}

absl::Status PackedMatcher::SkipExtras(std::vector<std::string>& notices) {
  if (quant_.source.empty()) return absl::OkStatus();
  // AutoGPTQ gives every module a bias.
  for (const auto& [module, tensor] : modules_) {
    if (matcher_.IsTaken(module + ".bias")) continue;
    RETURN_IF_ERROR(SkipZeros(matcher_, files_, module + ".bias",
                              "the model that config.json describes has no such bias"));
  }
  std::set<std::string_view> skipped;
  for (const TensorMatcher::Entry& entry : catalog_.entries) {
    const std::string_view name = entry.first;
    const std::string_view last = name.substr(name.rfind('.') + 1);
    if (std::ranges::count(kStaticScales, last) == 0) continue;
    matcher_.Skip(entry);
    skipped.insert(last);
  }
  if (!skipped.empty()) {
    notices.push_back(fmt::format(
        "{}: skipping the static scales of activations and the KV cache ({}), as Cistern finds "
        "scales as it runs",
        catalog_.source.string(), fmt::join(skipped, ", ")));
  }
  return absl::OkStatus();
}

}  // namespace cistern
