#include "scheduler/batch/input/block_checksums.h"

#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <span>

#include "common/os/read_at.h"
#include "common/units.h"

namespace cistern {
namespace {

using Checksum = XXH64_hash_t;

constexpr int64_t kBlockBytes = 64 * kKiB;
constexpr int64_t kChecksumBytes = sizeof(Checksum);

Checksum ChecksumOf(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace

absl::StatusOr<BlockChecksums> BlockChecksums::Create(int64_t start_bytes) {
  ASSIGN_OR_RETURN(TemporaryFile checksums, TemporaryFile::Create());
  return BlockChecksums(std::move(checksums), start_bytes);
}

absl::StatusOr<std::string> BlockChecksums::ReadBlock(const Descriptor& file, int64_t index,
                                                      NewBytes new_bytes) {
  const int64_t offset_bytes = start_bytes_ + index * kBlockBytes;
  if (offset_bytes > end_bytes_) return "";
  const int64_t num_recorded = std::min(kBlockBytes, end_bytes_ - offset_bytes);
  std::string block(new_bytes == NewBytes::kRecord ? kBlockBytes : num_recorded, '\0');
  const int64_t size = ReadAt(file.get(), offset_bytes, std::as_writable_bytes(std::span(block)));
  if (size < 0) return SystemError(errno, "cannot be read");
  block.resize(size);

  if (num_recorded > 0) RETURN_IF_ERROR(CheckBlock(index, block, num_recorded));
  if (size > num_recorded) {
    const Checksum checksum = ChecksumOf(block);
    RETURN_IF_ERROR(
        checksums_.Write(index * kChecksumBytes, std::as_bytes(std::span(&checksum, 1))));
    end_bytes_ = offset_bytes + size;
  }
  return block;
}

absl::Status BlockChecksums::CheckBlock(int64_t index, std::string_view block,
                                        size_t num_recorded) const {
  Checksum expected = 0;
  RETURN_IF_ERROR(
      checksums_.Read(index * kChecksumBytes, std::as_writable_bytes(std::span(&expected, 1))));
  if (ChecksumOf(block.substr(0, num_recorded)) == expected) return absl::OkStatus();
  return absl::DataLossError(fmt::format(
      "the input was {} while the job ran; the rows that have answers must stay as they were",
      block.size() < num_recorded ? "cut short or rewritten" : "changed"));
}

absl::Status BlockChecksums::Verify(const Descriptor& file) {
  for (int64_t index = 0; start_bytes_ + index * kBlockBytes < end_bytes_; ++index) {
    RETURN_IF_ERROR(ReadBlock(file, index, NewBytes::kIgnore).status());
  }
  return absl::OkStatus();
}

}  // namespace cistern
