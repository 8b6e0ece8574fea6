// Brings one part of a weight from its file to the host, in the form that a back end stores.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "common/model/input_file.h"
#include "common/model/memory/bands.h"
#include "common/model/weight_digest.h"
#include "kernels/backend.h"

namespace cistern {

class PartLoader {
 public:
  // Takes the next rows of the part, in the band's format. It may overwrite them.
  using StoreRows = absl::FunctionRef<absl::Status(int first_row, std::span<std::byte> rows)>;

  // Each byte that is read is added to `digest`.
  PartLoader(std::span<const InputFile> files, Backend& backend, WeightDigest& digest)
      : files_(files), backend_(backend), digest_(digest) {}

  // Passes as many rows at a time through `buffer` as it holds. `place` is the weight's region of
  // the arena, to which a part with scattered spans writes the band's input order.
  absl::Status Load(const Weight& weight, const WeightPart& part, const Band& band,
                    std::span<std::byte> buffer, std::span<std::byte> place, StoreRows store);

  // ReadMlpFactors's result, for the next MLP whose matrices are quantised.
  void SetMlpFactors(std::vector<float> factors) { mlp_factors_ = std::move(factors); }

 private:
  // Finishes rows that have just been read, and that start at `first_row` of their batch.
  using Finish = absl::FunctionRef<void(int first_row, std::span<const std::byte> rows)>;

  absl::Status LoadPlain(const Weight& weight, const WeightPart& part, StorageFormat format,
                         std::span<std::byte> buffer, StoreRows store);
  absl::Status LoadQuantized(const Weight& weight, const WeightPart& part, const Band& band,
                             std::span<std::byte> buffer, std::span<std::byte> place,
                             StoreRows store);
  absl::Status LoadAndQuantize(const Weight& weight, const WeightPart& part,
                               const QuantFormat& format, std::span<std::byte> buffer,
                               StoreRows store);
  void Quantize(const Weight& weight, int row, std::span<const std::byte> numbers,
                StorageFormat from, const QuantFormat& format, std::span<std::byte> out) const;
  absl::Status ReadBatch(const Weight& weight, const WeightPart& part, int first_row,
                         std::span<std::byte> out, Finish finish);

  std::span<const InputFile> files_;
  Backend& backend_;
  WeightDigest& digest_;
  std::vector<float> mlp_factors_;
};

}  // namespace cistern
