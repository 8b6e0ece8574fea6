#pragma once

#include <cstddef>
#include <span>

#include "common/model/input_file.h"
#include "common/model/weight_table.h"
#include "common/status.h"

namespace cistern {

// The size of one row that ReadRows gives, for a weight with `cols` columns.
int64_t RowBytesAsRead(const WeightPart& part, int cols);

// Whether the file has a row for each column, so that ReadRows is fastest on many rows at once.
bool IsTransposed(const WeightPart& part);

// Where a tensor with interleaved heads has one of the model's rows.
constexpr int InterleavedRow(int row, int head_size) {
  const int in_head = row % head_size;
  return row - in_head + (2 * (in_head % (head_size / 2))) + (in_head / (head_size / 2));
}

// Fills `out` with whole rows of `cols` numbers, from the part's `first_row` on. They come in
// row-major order and in their stored format, however the tensor is laid out or sliced. A quantised
// part gives QuantRows, and those have all of the tensor's columns.
absl::Status ReadRows(std::span<const InputFile> files, const WeightPart& part, int first_row,
                      int cols, std::span<std::byte> out);

}  // namespace cistern
