// A hash of every byte of a model's weights, to detect files that were mixed up by accident.
//
// It is the sum of the XXH3 hashes of pieces, each seeded with its tensor's name, type and
// position. A piece is a row, or a run of a row's columns if ranks may divide them and they are
// plain. So each rank hashes what it reads, in any order, and the ranks' shares add up to a number
// that depends on neither the files nor the ranks. Batch output keeps that number, so it must never
// change for any model.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "common/model/checkpoint.h"
#include "common/status.h"

namespace cistern {

// XXH3. One hash can be the next one's seed.
uint64_t HashBytes(std::string_view bytes, uint64_t seed = 0);

// The digest of one rank's weights.
struct WeightDigest {
  // Takes rows as ReadRows gives them, from the part's `first_row` on.
  void AddRows(const Weight& weight, const WeightPart& part, int first_row,
               std::span<const std::byte> rows);

  // Takes what QuantizedTensor::ReadColumnSpans gives.
  void AddColumnSpans(const WeightPart& part, std::span<const int> spans);

  void Add(const WeightDigest& other) {
    held += other.held;
    share += other.share;
  }

  uint64_t held = 0;   // Covers all that the rank holds.
  uint64_t share = 0;  // Leaves out what an earlier rank also holds.

  friend bool operator==(const WeightDigest&, const WeightDigest&) = default;
};

// Reads all the weights of a model, or of a rank's slice, through a small buffer. Ends early with
// the error of `check_stop`.
absl::StatusOr<WeightDigest> ReadDigest(const ModelLayout& model,
                                        absl::FunctionRef<absl::Status()> check_stop);

}  // namespace cistern
