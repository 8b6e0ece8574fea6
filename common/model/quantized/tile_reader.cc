#include "common/model/quantized/tile_reader.h"

#include <algorithm>
#include <vector>

#include "common/units.h"

namespace cistern {
namespace {

// Below the size from which malloc maps a block afresh.
constexpr int64_t kTileBufferBytes = 120 * kKiB;

// Copying this many unwanted bytes takes about as long as one more system call.
constexpr int64_t kMaxGapBytes = 2 * kKiB;

}  // namespace

absl::Status ForEachTile(std::span<const InputFile> files, const StoredGrid& grid, IndexRange lines,
                         IndexRange items, int line_step,
                         absl::FunctionRef<void(const GridTile&)> visit) {
  const int64_t item_bytes = grid.item_bytes;
  const int64_t line_bytes = grid.items_per_line * item_bytes;
  const int64_t max_stride = kTileBufferBytes / line_step;
  const bool reads_gaps =
      line_bytes <= max_stride && line_bytes - (items.size() * item_bytes) <= kMaxGapBytes;
  const auto width = static_cast<int>(std::min<int64_t>(items.size(), max_stride / item_bytes));
  const int64_t stride = reads_gaps ? line_bytes : width * item_bytes;
  const int height = std::min(lines.size(), static_cast<int>(max_stride / stride) * line_step);
  std::vector<std::byte> buffer(height * stride);

  for (int item = items.first; item < items.end; item += width) {
    for (int line = lines.first; line < lines.end; line += height) {
      const GridTile tile = {.lines = {line, std::min(line + height, lines.end)},
                             .items = {item, std::min(item + width, items.end)},
                             .data = buffer.data(),
                             .line_stride = stride,
                             .item_bytes = grid.item_bytes};
      const int lines_per_read = reads_gaps ? tile.lines.size() : 1;
      const int64_t read_bytes = ((lines_per_read - 1) * stride) + (tile.items.size() * item_bytes);
      for (int done = 0; done < tile.lines.size(); done += lines_per_read) {
        RETURN_IF_ERROR(files[grid.file].Read(
            grid.offset_bytes + ((line + done) * line_bytes) + (item * item_bytes),
            std::span(buffer).subspan(done * stride, read_bytes)));
      }
      visit(tile);
    }
  }
  return absl::OkStatus();
}

}  // namespace cistern
