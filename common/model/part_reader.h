#pragma once

#include <cstddef>
#include <span>

#include "common/model/input_file.h"
#include "common/model/weight_table.h"
#include "common/status.h"

namespace cistern {

// Fills `out` with whole rows of `cols` numbers, from the part's `first_row` on. They come in
// row-major order and in their stored format, however the tensor is laid out or sliced.
absl::Status ReadRows(const InputFile& file, const WeightPart& part, int first_row, int cols,
                      std::span<std::byte> out);

}  // namespace cistern
