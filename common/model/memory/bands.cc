#include "common/model/memory/bands.h"

#include "common/model/buffer_sizes.h"
#include "common/model/memory/device_needs.h"
#include "common/model/quantized/column_cut.h"
#include "common/model/quantized/quant_policy.h"

namespace cistern {
namespace {

bool IsScattered(const WeightPart& part) {
  return part.quantized != nullptr && part.quantized->traits().has_scattered_spans;
}

// The band that a part would be alone, before it is placed.
Band BandOf(const ModelSpec& spec, const Weight& weight, const WeightPart& part,
            const Capacity& capacity) {
  Band band = {.parts = {&part, 1}, .first_row = part.first_row, .cols = weight.cols};
  if (part.quantized != nullptr) {
    const ColumnCut cut(part.quantized->traits(), part.first_tensor_col, weight.cols);
    band.format = StorageFormat::kQuantized;
    band.quant = cut.stored_format();
    band.cols = cut.stored_cols();
    return band;
  }
  if (const auto quant = QuantFormatFor(spec, weight, part, capacity.quantization)) {
    band.format = StorageFormat::kQuantized;
    band.quant = *quant;
    return band;
  }
  const StorageFormat plain =
      weight.format == StorageFormat::kQuantized ? part.format : weight.format;
  band.format = NeedsOf(capacity.device).MatrixFormat(plain, capacity);
  return band;
}

// Scattered spans may be in another order in each tensor.
bool CanJoin(const Band& first, const Band& second) {
  const WeightPart& last = first.parts.back();
  const WeightPart& next = second.parts.front();
  return first.format == second.format && first.quant == second.quant &&
         (last.quantized == next.quantized || (!IsScattered(last) && !IsScattered(next)));
}

}  // namespace

std::vector<Band> BandsOf(const ModelSpec& spec, const Weight& weight, const Capacity& capacity) {
  std::vector<Band> bands;
  for (const WeightPart& part : weight.parts) {
    const Band band = BandOf(spec, weight, part, capacity);
    if (bands.empty() || !CanJoin(bands.back(), band)) {
      bands.push_back(band);
    } else {
      bands.back().parts = {bands.back().parts.data(), &part + 1};
    }
  }
  RegionCursor cursor;
  for (size_t i = 0; i < bands.size(); ++i) {
    Band& band = bands[i];
    band.rows = (i + 1 < bands.size() ? bands[i + 1].first_row : weight.rows) - band.first_row;
    band.matrix = cursor.Take(PackedMatrixBytes(band.rows, band.cols, band.format, band.quant));
    band.input_order = cursor.Take(IsScattered(band.parts.front()) ? band.cols : 0, sizeof(int));
  }
  return bands;
}

}  // namespace cistern
