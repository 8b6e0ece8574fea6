#include "scheduler/plan/weight_formats.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <set>

#include "common/model/memory/bands.h"
#include "common/model/quantized/quant_policy.h"

namespace cistern {
namespace {

// Calls `visit` with each weight that is a matrix, and each of its bands that holds plain numbers.
void ForEachPlainBand(std::span<const ModelLayout> shards, const Capacity& capacity,
                      const auto& visit) {
  for (const ModelLayout& shard : shards) {
    for (const Weight& weight : shard.weights) {
      if (weight.kind != WeightKind::kMatrix) continue;
      for (const Band& band : BandsOf(shard.spec, weight, capacity)) {
        if (band.format != StorageFormat::kQuantized) visit(weight, band);
      }
    }
  }
}

std::optional<std::string> NoticeOnNarrowing(std::span<const ModelLayout> shards,
                                             const Capacity& capacity) {
  std::optional<StorageFormat> narrowed;
  ForEachPlainBand(shards, capacity, [&](const Weight& /*weight*/, const Band& band) {
    for (const WeightPart& part : band.parts) {
      if (band.format != part.format && band.format != StorageFormat::kF32) narrowed = band.format;
    }
  });
  if (!narrowed) return std::nullopt;
  const bool is_mixed =
      capacity.quantization != Quantization::kNone || HasQuantizedMatrix(shards.front());
  return fmt::format("{} are narrowed to {} on the {}",
                     is_mixed ? "the weights that are not quantised" : "the checkpoint's weights",
                     NameOf(*narrowed), capacity.device == DeviceKind::kCuda ? "GPU" : "CPU");
}

std::optional<std::string> NoticeOnPlainMatrices(std::span<const ModelLayout> shards,
                                                 const Capacity& capacity) {
  if (capacity.quantization == Quantization::kNone) return std::nullopt;
  std::set<std::string_view> names;
  std::string example;
  ForEachPlainBand(shards, capacity, [&](const Weight& weight, const Band& band) {
    if (!IsWorthQuantizing(weight) || weight.cols % kQuantRun == 0) return;
    for (const WeightPart& part : band.parts) names.insert(part.name);
    if (!example.empty()) return;
    example = fmt::format("{} has {}{}", band.parts.front().name, weight.cols,
                          shards.size() > 1 ? " on one rank" : "");
  });
  if (names.empty()) return std::nullopt;
  return fmt::format(
      "--quantization leaves {} of the tensors unquantised, as it needs a multiple of {} columns: "
      "{}",
      names.size(), kQuantRun, example);
}

}  // namespace

absl::Status CheckQuantization(const ModelLayout& model, const SizingFlags& flags) {
  if (flags.quantization == Quantization::kNone || !HasQuantizedMatrix(model))
    return absl::OkStatus();
  return Invalid("the checkpoint is quantised already, so leave out --quantization {}",
                 NameOf(flags.quantization));
}

std::string_view DescribeWeights(const ModelLayout& shard, const Capacity& capacity) {
  switch (capacity.quantization) {
    case Quantization::kNone:
      if (HasQuantizedMatrix(shard)) return "quantised, as in the checkpoint";
      return capacity.device == DeviceKind::kCuda ? "in 16 bits"
                                                  : "packed, in the checkpoint's type";
    case Quantization::kInt8:
      return "quantised to int8";
    case Quantization::kInt4:
      return "quantised to int4, with the sensitive ones wider";
    case Quantization::kFp8:
      return "quantised to fp8";
  }
  std::abort();
}

std::vector<std::string> NoticesOnWeights(std::span<const ModelLayout> shards,
                                          const Capacity& capacity) {
  std::vector<std::string> notices;
  for (const auto& notice :
       {NoticeOnPlainMatrices(shards, capacity), NoticeOnNarrowing(shards, capacity)}) {
    if (notice) notices.push_back(*notice);
  }
  return notices;
}

}  // namespace cistern
