#include "common/model/part_reader.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "common/model/quantized/quantized_tensor.h"
#include "common/quant_row.h"
#include "common/units.h"

namespace cistern {
namespace {

// For a transposed tensor, in which each column is contiguous. Reads enough columns at once to fill
// a cache line of each output row.
template <typename Number>
absl::Status ReadByColumns(const InputFile& file, const WeightPart& part, int first_row, int cols,
                           std::span<std::byte> out) {
  constexpr int kTileCols = 64 / sizeof(Number);
  // Not a power of two, which would put a row's numbers in the same set of the cache.
  constexpr size_t kTileRows = (4 * kKiB + 64) / sizeof(Number);
  const size_t num_rows = out.size() / (cols * sizeof(Number));
  std::vector<Number> tile(kTileCols * kTileRows);
  for (size_t row = 0; row < num_rows; row += kTileRows) {
    const size_t height = std::min(kTileRows, num_rows - row);
    for (int col = 0; col < cols; col += kTileCols) {
      const int width = std::min(kTileCols, cols - col);
      for (int x = 0; x < width; ++x) {
        RETURN_IF_ERROR(file.Read(part.OffsetOf(first_row + static_cast<int>(row), col + x),
                                  std::as_writable_bytes(std::span(&tile[x * kTileRows], height))));
      }
      const Number* const from = tile.data();
      for (size_t y = 0; y < height; ++y) {
        std::byte* const to = &out[(((row + y) * cols) + col) * sizeof(Number)];
        for (int x = 0; x < width; ++x) {
          std::memcpy(&to[x * sizeof(Number)], &from[(x * kTileRows) + y], sizeof(Number));
        }
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

int64_t RowBytesAsRead(const WeightPart& part, int cols) {
  if (part.quantized == nullptr) return BytesOf(part.format, cols);
  return UnpackedRowBytes(part.quantized->traits().format, part.quantized->traits().cols);
}

bool IsTransposed(const WeightPart& part) {
  return part.quantized == nullptr ? part.col_stride != 1 : part.quantized->traits().is_transposed;
}

absl::Status ReadRows(std::span<const InputFile> files, const WeightPart& part, int first_row,
                      int cols, std::span<std::byte> out) {
  if (part.quantized != nullptr) {
    std::ranges::fill(out, std::byte{0});
    return part.quantized->ReadRows(files, part.first_tensor_row + first_row, out);
  }
  const InputFile& file = files[part.file];
  if (IsTransposed(part)) {
    return BytesOf(part.format, 1) == sizeof(uint16_t)
               ? ReadByColumns<uint16_t>(file, part, first_row, cols, out)
               : ReadByColumns<uint32_t>(file, part, first_row, cols, out);
  }
  const int head_size = part.interleaved_head_size;
  if (part.row_stride == cols && head_size == 0) return file.Read(part.OffsetOf(first_row, 0), out);
  const int64_t row_bytes = BytesOf(part.format, cols);
  for (int row = first_row; !out.empty(); ++row, out = out.subspan(row_bytes)) {
    const int stored_row = head_size == 0 ? row : InterleavedRow(row, head_size);
    RETURN_IF_ERROR(file.Read(part.OffsetOf(stored_row, 0), out.first(row_bytes)));
  }
  return absl::OkStatus();
}

}  // namespace cistern
