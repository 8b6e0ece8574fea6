#include "common/model/gguf/block_tensor.h"

#include <algorithm>
#include <array>

#include "common/model/part_reader.h"

namespace cistern {

GgufBlockTensor::GgufBlockTensor(const GgufBlockType& type, int file, const GgufTensor& tensor,
                                 int interleaved_head_size)
    : QuantizedTensor({.format = type.format, .cols = static_cast<int>(tensor.shape.back())}),
      type_(type),
      file_(file),
      offset_bytes_(tensor.offset_bytes),
      block_bytes_(tensor.type->block_bytes),
      interleaved_head_size_(interleaved_head_size) {}

absl::Status GgufBlockTensor::ReadRows(std::span<const InputFile> files, int first_row,
                                       std::span<std::byte> out) const {
  if (interleaved_head_size_ == 0) return ReadStoredRows(files[file_], first_row, out);
  const size_t row_bytes = UnpackedRowBytes(type_.format, traits().cols);
  for (int row = first_row; !out.empty(); ++row, out = out.subspan(row_bytes)) {
    RETURN_IF_ERROR(ReadStoredRows(files[file_], InterleavedRow(row, interleaved_head_size_),
                                   out.first(row_bytes)));
  }
  return absl::OkStatus();
}

absl::Status GgufBlockTensor::ReadStoredRows(const InputFile& file, int first_row,
                                             std::span<std::byte> out) const {
  const int cols = traits().cols;
  const int64_t row_blocks = cols / type_.format.span;
  const auto num_rows = static_cast<int>(std::ssize(out) / UnpackedRowBytes(type_.format, cols));
  int64_t next_byte = offset_bytes_ + (first_row * row_blocks * block_bytes_);
  int64_t unread_bytes = num_rows * row_blocks * block_bytes_;

  std::array<uint8_t, 32 * kKiB> buffer;
  std::span<uint8_t> blocks;  // Read, and not yet unpacked.
  for (int row = 0; row < num_rows; ++row) {
    const QuantRow<std::byte> unpacked(out, type_.format, cols, row);
    for (int64_t index = 0; index < row_blocks;) {
      if (blocks.empty()) {
        const int64_t size =
            std::min(unread_bytes, std::ssize(buffer) / block_bytes_ * block_bytes_);
        blocks = std::span(buffer).first(size);
        RETURN_IF_ERROR(file.Read(next_byte, std::as_writable_bytes(blocks)));
        next_byte += size;
        unread_bytes -= size;
      }
      const int64_t count = std::min(row_blocks - index, std::ssize(blocks) / block_bytes_);
      type_.unpack(blocks.first(count * block_bytes_), block_bytes_, index, unpacked);
      blocks = blocks.subspan(count * block_bytes_);
      index += count;
    }
  }
  return absl::OkStatus();
}

}  // namespace cistern
