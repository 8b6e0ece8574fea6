#include "scheduler/batch/input/block_checksums.h"

#include <algorithm>
#include <cerrno>
#include <functional>
#include <span>

#include "common/units.h"

namespace cistern {
namespace {

using Checksum = size_t;

constexpr int64_t kBlockBytes = 64 * kKiB;
constexpr int64_t kChecksumBytes = sizeof(Checksum);

Checksum ChecksumOf(const std::string& block) { return std::hash<std::string>()(block); }

// The result is shorter only at the end of the file.
absl::StatusOr<std::string> ReadAt(const Descriptor& file, int64_t offset_bytes, int64_t size) {
  std::string bytes(size, '\0');
  int64_t filled = 0;
  while (filled < size) {
    const ssize_t count = pread(file.get(), &bytes[filled], size - filled, offset_bytes + filled);
    if (count < 0) return SystemError(errno, "cannot be read");
    if (count == 0) break;
    filled += count;
  }
  bytes.resize(filled);
  return bytes;
}

}  // namespace

absl::StatusOr<BlockChecksums> BlockChecksums::Of(const Descriptor& file, int64_t start_bytes) {
  ASSIGN_OR_RETURN(TemporaryFile checksums, TemporaryFile::Create());
  BlockChecksums result(std::move(checksums), start_bytes);
  for (int64_t index = 0;; ++index) {
    ASSIGN_OR_RETURN(const std::string block, ReadAt(file, result.end_bytes_, kBlockBytes));
    const Checksum checksum = ChecksumOf(block);
    RETURN_IF_ERROR(
        result.checksums_.Write(index * kChecksumBytes, std::as_bytes(std::span(&checksum, 1))));
    result.end_bytes_ += std::ssize(block);
    if (std::ssize(block) < kBlockBytes) return result;
  }
}

absl::StatusOr<std::string> BlockChecksums::ReadBlock(const Descriptor& file, int64_t index) const {
  const int64_t offset_bytes = start_bytes_ + index * kBlockBytes;
  const int64_t size = std::min(kBlockBytes, end_bytes_ - offset_bytes);
  if (size <= 0) return "";
  Checksum expected = 0;
  RETURN_IF_ERROR(
      checksums_.Read(index * kChecksumBytes, std::as_writable_bytes(std::span(&expected, 1))));
  ASSIGN_OR_RETURN(std::string block, ReadAt(file, offset_bytes, size));
  if (ChecksumOf(block) == expected) return block;
  return absl::DataLossError(fmt::format(
      "the input was {} while the job ran; the rows that have answers must stay as they were",
      std::ssize(block) < size ? "cut short or rewritten" : "changed"));
}

absl::Status BlockChecksums::Verify(const Descriptor& file) const {
  for (int64_t index = 0; start_bytes_ + index * kBlockBytes < end_bytes_; ++index) {
    RETURN_IF_ERROR(ReadBlock(file, index).status());
  }
  return absl::OkStatus();
}

}  // namespace cistern
