#include "common/model/part_reader.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "common/units.h"

namespace cistern {
namespace {

// Reads each column, which the file has in one run, and deals it out to the rows.
template <typename Number>
absl::Status ReadByColumns(const InputFile& file, const WeightPart& part, int first_row, int cols,
                           std::span<std::byte> out) {
  const size_t row_bytes = cols * sizeof(Number);
  const size_t num_rows = out.size() / row_bytes;
  std::array<Number, 4 * kKiB / sizeof(Number)> piece{};
  for (size_t row = 0; row < num_rows; row += piece.size()) {
    const auto numbers = std::span(piece).first(std::min(piece.size(), num_rows - row));
    for (int col = 0; col < cols; ++col) {
      RETURN_IF_ERROR(file.Read(part.OffsetOf(first_row + static_cast<int>(row), col),
                                std::as_writable_bytes(numbers)));
      for (size_t i = 0; i < numbers.size(); ++i) {
        std::memcpy(&out[((row + i) * row_bytes) + (col * sizeof(Number))], &numbers[i],
                    sizeof(Number));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadRows(const InputFile& file, const WeightPart& part, int first_row, int cols,
                      std::span<std::byte> out) {
  if (part.col_stride != 1) {
    return part.dtype == DType::kF32 ? ReadByColumns<uint32_t>(file, part, first_row, cols, out)
                                     : ReadByColumns<uint16_t>(file, part, first_row, cols, out);
  }
  if (part.row_stride == cols) return file.Read(part.OffsetOf(first_row, 0), out);
  const int64_t row_bytes = int64_t{cols} * BytesOf(part.dtype);
  for (int64_t row = 0; row < std::ssize(out) / row_bytes; ++row) {
    RETURN_IF_ERROR(
        file.Read(part.OffsetOf(first_row + row, 0), out.subspan(row * row_bytes, row_bytes)));
  }
  return absl::OkStatus();
}

}  // namespace cistern
