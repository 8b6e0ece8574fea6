#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "common/os/descriptor.h"
#include "common/status.h"
#include "scheduler/batch/temporary_file.h"

namespace cistern {

// Remembers a checksum of each 64 KiB block of a file, so that a job which reads its input again
// hours later gets either the same bytes or an error.
class BlockChecksums {
 public:
  // What a read does with the bytes past end_bytes(), which have no checksum yet.
  enum class NewBytes : uint8_t { kIgnore, kRecord };

  // Block 0 will begin at `start_bytes` in the file. No bytes are recorded yet.
  static absl::StatusOr<BlockChecksums> Create(int64_t start_bytes);

  // The offset at which the recorded bytes end.
  int64_t end_bytes() const { return end_bytes_; }

  // Returns an empty string past the last block. Fails if the block's recorded bytes have changed.
  absl::StatusOr<std::string> ReadBlock(const Descriptor& file, int64_t index, NewBytes new_bytes);

  // Fails if any recorded bytes have changed.
  absl::Status Verify(const Descriptor& file);

 private:
  BlockChecksums(TemporaryFile checksums, int64_t start_bytes)
      : checksums_(std::move(checksums)), start_bytes_(start_bytes), end_bytes_(start_bytes) {}

  absl::Status CheckBlock(int64_t index, std::string_view block, size_t num_recorded) const;

  TemporaryFile checksums_;  // Not in memory, which would then grow with the input.
  int64_t start_bytes_;
  int64_t end_bytes_;
};

}  // namespace cistern
