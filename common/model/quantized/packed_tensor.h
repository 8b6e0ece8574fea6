// Unpacks the matrices of AWQ, GPTQ, FP8 and compressed-tensors checkpoints.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/model/quantized/pack_scheme.h"
#include "common/model/quantized/quantized_tensor.h"
#include "common/model/quantized/tile_reader.h"

namespace cistern {

// The tensors of one module, whose types and shapes agree with its scheme.
struct PackedGrids {
  StoredGrid codes;
  StoredGrid scales;

  // In words that each have several rows, or in a signed byte for each scale. If the scheme is
  // symmetric, they are only checked.
  std::optional<StoredGrid> zero_points;

  std::optional<StoredGrid> column_spans;  // One line of 32-bit integers.
};

// ReadRows refuses a number that is not finite, and a zero point that the scheme rules out.
class PackedTensor final : public QuantizedTensor {
 public:
  PackedTensor(const PackScheme& scheme, int cols, PackedGrids grids)
      : QuantizedTensor(scheme.TraitsFor(cols)), scheme_(scheme), grids_(std::move(grids)) {}

  absl::Status ReadRows(std::span<const InputFile> files, int first_row,
                        std::span<std::byte> out) const override;

  absl::StatusOr<std::vector<int>> ReadColumnSpans(std::span<const InputFile> files) const override;

 private:
  class Batch;

  absl::Status ReadCodes(const Batch& batch) const;
  absl::Status ReadScales(const Batch& batch) const;
  absl::Status ReadZeroPoints(const Batch& batch) const;

  PackScheme scheme_;
  PackedGrids grids_;
};

}  // namespace cistern
