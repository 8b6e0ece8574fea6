#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "common/os/descriptor.h"
#include "common/status.h"

namespace cistern {

// An unnamed file in TMPDIR, for data that grows with the size of a job and so cannot be in memory.
class TemporaryFile {
 public:
  static absl::StatusOr<TemporaryFile> Create();

  // Bytes that have never been written read as zeros.
  absl::Status Read(int64_t offset_bytes, std::span<std::byte> bytes) const;
  absl::Status Write(int64_t offset_bytes, std::span<const std::byte> bytes) const;

 private:
  explicit TemporaryFile(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
};

}  // namespace cistern
