#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "common/os/descriptor.h"
#include "common/status.h"
#include "scheduler/batch/temporary_file.h"

namespace cistern {

// What a file held at one moment, as a checksum of each 64 KiB block. It lets a job read its input
// hours later and get either the same bytes or an error. Bytes appended since are ignored.
class BlockChecksums {
 public:
  // Covers `file` from `start_bytes` to its end.
  static absl::StatusOr<BlockChecksums> Of(const Descriptor& file, int64_t start_bytes);

  int64_t end_bytes() const { return end_bytes_; }

  // Empty past the last block. Fails if the block has changed.
  absl::StatusOr<std::string> ReadBlock(const Descriptor& file, int64_t index) const;

  // Fails if any block has changed.
  absl::Status Verify(const Descriptor& file) const;

 private:
  BlockChecksums(TemporaryFile checksums, int64_t start_bytes)
      : checksums_(std::move(checksums)), start_bytes_(start_bytes), end_bytes_(start_bytes) {}

  TemporaryFile checksums_;  // In memory they would grow with the input.
  int64_t start_bytes_;
  int64_t end_bytes_;
};

}  // namespace cistern
