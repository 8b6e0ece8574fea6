#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/status.h"

namespace cistern {

// An open file that is read at offsets, and never mapped: mapped pages would count as the process's
// own memory. Errors name the path. Thread-safe.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);
  static absl::StatusOr<std::vector<InputFile>> OpenAll(
      std::span<const std::filesystem::path> paths);

  InputFile(InputFile&& other) noexcept
      : path_(std::move(other.path_)),
        descriptor_(std::exchange(other.descriptor_, -1)),
        size_bytes_(other.size_bytes_) {}
  InputFile& operator=(InputFile&&) = delete;
  ~InputFile();

  int64_t size_bytes() const { return size_bytes_; }

  // Fills all of `out`, or fails.
  absl::Status Read(int64_t offset_bytes, std::span<std::byte> out) const;

  // The first `size_bytes`, or all of a shorter file.
  absl::StatusOr<std::string> ReadStart(int64_t size_bytes) const;

 private:
  InputFile(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
  int64_t size_bytes_ = 0;
};

}  // namespace cistern
