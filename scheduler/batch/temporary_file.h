#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "common/os/descriptor.h"
#include "common/status.h"

namespace cistern {

// A file without a name, in TMPDIR, for what would make memory grow with the size of a job.
class TemporaryFile {
 public:
  static absl::StatusOr<TemporaryFile> Create();

  // What has never been written reads as zeros.
  absl::Status Read(int64_t offset_bytes, std::span<std::byte> bytes) const;
  absl::Status Write(int64_t offset_bytes, std::span<const std::byte> bytes) const;

 private:
  explicit TemporaryFile(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
};

}  // namespace cistern
