#include "common/model/quantized/packed_module.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "common/model/quantized/column_cut.h"
#include "common/model/quantized/packed_tensor.h"
#include "common/units.h"

namespace cistern {
namespace {

using MatchedEntry = TensorMatcher::Entry;

struct ItemType {
  std::string_view name;  // As safetensors spells it.
  int bytes = 0;
};

constexpr ItemType kWordItems = {"I32", 4};
constexpr ItemType kInt8Items = {"I8", 1};
constexpr ItemType kFp8Items = {"F8_E4M3", 1};

std::vector<int64_t> WithoutOnes(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

class ModuleClaim {
 public:
  ModuleClaim(TensorMatcher& matcher, std::span<const InputFile> files, std::string module,
              const PackScheme& scheme, int rows, int cols)
      : matcher_(matcher),
        files_(files),
        module_(std::move(module)),
        scheme_(scheme),
        rows_(rows),
        cols_(cols),
        num_spans_(CountsOf(scheme.TraitsFor(cols).format, cols).scales) {}

  absl::StatusOr<std::shared_ptr<const QuantizedTensor>> Run() && {
    ASSIGN_OR_RETURN(grids_.codes, TakeCodes());
    RETURN_IF_ERROR(TakeScales());
    RETURN_IF_ERROR(TakeZeroPoints());
    RETURN_IF_ERROR(TakeColumnSpans());
    matcher_.Take(NameOf("weight_shape"));  // It repeats what config.json says.
    return std::make_shared<PackedTensor>(scheme_, cols_, std::move(grids_));
  }

 private:
  std::string NameOf(std::string_view tensor) const {
    return fmt::format("{}.{}", module_, tensor);
  }

  // Tools differ in whether they keep a dimension of one.
  absl::StatusOr<StoredGrid> TakeGrid(std::string_view suffix,
                                      std::initializer_list<ItemType> types, int num_lines,
                                      int items_per_line) {
    const MatchedEntry* entry = matcher_.Take(NameOf(suffix));
    if (entry == nullptr) return matcher_.RefuseMissing(NameOf(suffix));
    const StoredTensor& tensor = entry->second.tensor;
    std::string label = matcher_.Describe(*entry);
    const ItemType* type = std::ranges::find(types, tensor.dtype_name, &ItemType::name);
    if (tensor.dtype_name.starts_with("torch.")) {
      return Invalid("{} is quantised, and only safetensors files may have such tensors", label);
    }
    if (type == types.end()) {
      std::vector<std::string_view> names;
      for (const ItemType& each : types) names.push_back(each.name);
      return Invalid("{} has type {}, but the quantisation settings imply {}", label,
                     Printable(tensor.dtype_name), fmt::join(names, " or "));
    }
    if (WithoutOnes(tensor.shape) != WithoutOnes({num_lines, items_per_line})) {
      return Invalid(
          "{} has shape [{}], but the model's shape and quantisation settings imply [{}, {}]",
          label, fmt::join(tensor.shape, ", "), num_lines, items_per_line);
    }
    if (tensor.size_bytes != int64_t{num_lines} * items_per_line * type->bytes) {
      return Invalid("{}: {} bytes do not match its shape and type", label, tensor.size_bytes);
    }
    return StoredGrid{.label = std::move(label),
                      .file = entry->second.file,
                      .offset_bytes = tensor.offset_bytes,
                      .item_bytes = type->bytes,
                      .items_per_line = items_per_line};
  }

  // For a tensor with an item for each span of each `rows_per_item` rows.
  absl::StatusOr<StoredGrid> TakeBySpan(std::string_view suffix,
                                        std::initializer_list<ItemType> types, int rows_per_item) {
    const int num_runs = CeilDiv(rows_, rows_per_item);
    return scheme_.is_transposed() ? TakeGrid(suffix, types, num_spans_, num_runs)
                                   : TakeGrid(suffix, types, num_runs, num_spans_);
  }

  absl::StatusOr<StoredGrid> TakeCodes() {
    const int per_word = scheme_.codes_per_word();
    switch (scheme_.packing) {
      case Packing::kAwq:
        return TakeGrid("qweight", {kWordItems}, cols_, CeilDiv(rows_, per_word));
      case Packing::kGptq:
        return TakeGrid("qweight", {kWordItems}, cols_ / per_word, rows_);
      case Packing::kWords:
        return TakeGrid("weight_packed", {kWordItems}, rows_, cols_ / per_word);
      case Packing::kBytes:
        break;
    }
    return TakeGrid("weight", {scheme_.code == CodeType::kFp8 ? kFp8Items : kInt8Items}, rows_,
                    cols_);
  }

  absl::Status TakeScales() {
    // Despite its name, weight_scale_inv multiplies the codes too.
    std::string_view suffix = "weight_scale";
    if (matcher_.Find(NameOf("weight_scale_inv")) != nullptr) suffix = "weight_scale_inv";
    if (scheme_.is_transposed()) suffix = "scales";

    // FP8's settings do not say whether each row has a scale of its own.
    if (const MatchedEntry* entry = matcher_.Find(NameOf(suffix)); entry != nullptr) {
      const StoredTensor& tensor = entry->second.tensor;
      if (scheme_.group_size == 0 && WithoutOnes(tensor.shape).empty())
        scheme_.rows_per_scale = rows_;
      for (const DType type : {DType::kBf16, DType::kF16, DType::kF32}) {
        if (tensor.format == StorageFormatOf(type)) scheme_.scale_type = type;
      }
    }
    ASSIGN_OR_RETURN(grids_.scales, TakeBySpan(suffix, {{"F16", 2}, {"BF16", 2}, {"F32", 4}},
                                               scheme_.rows_per_scale));
    return absl::OkStatus();
  }

  absl::Status TakeZeroPoints() {
    const std::string_view suffix = scheme_.is_transposed() ? "qzeros" : "weight_zero_point";
    if (scheme_.is_symmetric && !scheme_.is_transposed()) {
      return SkipZeros(matcher_, files_, NameOf(suffix), "the quantisation settings say symmetric");
    }
    // Older releases of compressed-tensors pack the codes, but not the zero points.
    const MatchedEntry* entry = matcher_.Find(NameOf(suffix));
    const bool is_in_words =
        scheme_.is_transposed() || (scheme_.packing == Packing::kWords && entry != nullptr &&
                                    entry->second.tensor.dtype_name == kWordItems.name);
    ASSIGN_OR_RETURN(grids_.zero_points,
                     TakeBySpan(suffix, {is_in_words ? kWordItems : kInt8Items},
                                is_in_words ? scheme_.codes_per_word() : scheme_.rows_per_scale));
    return absl::OkStatus();
  }

  // The tensor decides whether the spans are scattered, whatever the settings say.
  absl::Status TakeColumnSpans() {
    const std::string_view suffix = scheme_.is_transposed() ? "g_idx" : "weight_g_idx";
    if (!scheme_.TraitsFor(cols_).has_scattered_spans && matcher_.Find(NameOf(suffix)) == nullptr) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const StoredGrid grid, TakeGrid(suffix, {kWordItems}, 1, cols_));
    grids_.column_spans = grid;
    scheme_.has_activation_order = true;
    const PackedTensor tensor(scheme_, cols_, grids_);
    ASSIGN_OR_RETURN(const std::vector<int> spans, tensor.ReadColumnSpans(files_));

    int in_order = 0;
    while (in_order < cols_ && spans[in_order] == in_order / tensor.traits().format.span)
      ++in_order;
    // compressed-tensors fills it with -1 until it has an order.
    const bool is_unset = !scheme_.is_transposed() && std::ranges::count(spans, -1) == cols_;
    scheme_.has_activation_order = in_order < cols_ && !is_unset;
    if (!scheme_.has_activation_order) return absl::OkStatus();
    return WithContext(ColumnCut(tensor.traits(), 0, cols_).Gather(spans), grid.label);
  }

  TensorMatcher& matcher_;
  std::span<const InputFile> files_;
  std::string module_;
  PackScheme scheme_;
  int rows_;
  int cols_;
  int num_spans_;
  PackedGrids grids_;
};

}  // namespace

bool IsPackedModule(const TensorMatcher& matcher, const std::string& module) {
  const auto has = [&](const char* suffix) { return matcher.Find(module + suffix) != nullptr; };
  if (has(".qweight") || has(".weight_packed")) return true;
  const MatchedEntry* weight = matcher.Find(module + ".weight");
  if (weight == nullptr) return false;
  const StoredTensor& tensor = weight->second.tensor;
  return !tensor.format &&
         (tensor.dtype_name == kInt8Items.name || tensor.dtype_name == kFp8Items.name ||
          has(".weight_scale") || has(".weight_scale_inv"));
}

absl::StatusOr<std::shared_ptr<const QuantizedTensor>> ClaimPackedModule(
    TensorMatcher& matcher, std::span<const InputFile> files, const std::string& module,
    const PackScheme& scheme, int rows, int cols) {
  return ModuleClaim(matcher, files, module, scheme, rows, cols).Run();
}

absl::Status SkipZeros(TensorMatcher& matcher, std::span<const InputFile> files,
                       const std::string& name, std::string_view reason) {
  const MatchedEntry* entry = matcher.Take(name);
  if (entry == nullptr) return absl::OkStatus();
  const StoredTensor& tensor = entry->second.tensor;
  std::vector<std::byte> piece;
  for (int64_t done = 0; done < tensor.size_bytes; done += std::ssize(piece)) {
    piece.resize(std::min(64 * kKiB, tensor.size_bytes - done));
    RETURN_IF_ERROR(files[entry->second.file].Read(tensor.offset_bytes + done, piece));
    if (std::ranges::count(piece, std::byte{0}) != std::ssize(piece)) {
      return Invalid("{} is not all zeros, but {}", matcher.Describe(*entry), reason);
    }
  }
  return absl::OkStatus();
}

}  // namespace cistern
