// How a worker keeps a weight matrix. The parts of a fused matrix may be quantised differently, so
// it is kept as bands of consecutive rows, each a matrix of its own in one format.
#pragma once

#include <span>
#include <vector>

#include "common/capacity.h"
#include "common/model/region.h"
#include "common/model/weight_table.h"

namespace cistern {

struct Band {
  std::span<const WeightPart> parts;  // Of the weight.
  int first_row = 0;
  int rows = 0;
  int cols = 0;  // As stored, which may be more than the weight has.
  StorageFormat format = StorageFormat::kF32;
  QuantFormat quant;  // If the format is kQuantized.

  // Counted from the start of the weight's own region. The second is last, and usually empty.
  Region matrix;
  Region input_order;
};

// `spec` and `weight`, which is a matrix, are one rank's shard.
std::vector<Band> BandsOf(const ModelSpec& spec, const Weight& weight, const Capacity& capacity);

}  // namespace cistern
