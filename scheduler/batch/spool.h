#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "common/units.h"
#include "scheduler/batch/temporary_file.h"

namespace cistern {

// Holds a reply of any size until it can be written: its start in memory, and the rest in a
// temporary file. Append the whole reply before reading any of it.
class Spool {
 public:
  // `total_bytes` counts what this and other spools hold.
  explicit Spool(std::atomic<int64_t>& total_bytes) : total_bytes_(total_bytes) {}
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool() { total_bytes_ -= size_bytes_; }

  absl::Status Append(std::string_view piece) {
    size_bytes_ += std::ssize(piece);
    total_bytes_ += std::ssize(piece);
    if (size_bytes_ <= kMemoryBytes) {
      start_ += piece;
      return absl::OkStatus();
    }
    if (!file_) {
      ASSIGN_OR_RETURN(file_, TemporaryFile::Create());
    }
    return file_->Write(std::exchange(file_bytes_, file_bytes_ + std::ssize(piece)),
                        std::as_bytes(std::span(piece)));
  }

  // Empty at the end.
  absl::StatusOr<std::string> NextPiece() {
    if (!start_.empty() || !file_) return std::exchange(start_, {});
    std::string piece(std::min(kMemoryBytes, file_bytes_ - read_bytes_), '\0');
    RETURN_IF_ERROR(file_->Read(read_bytes_, std::as_writable_bytes(std::span(piece))));
    read_bytes_ += std::ssize(piece);
    return piece;
  }

 private:
  static constexpr int64_t kMemoryBytes = 32 * kKiB;

  std::atomic<int64_t>& total_bytes_;
  int64_t size_bytes_ = 0;
  std::string start_;
  std::optional<TemporaryFile> file_;
  int64_t file_bytes_ = 0;
  int64_t read_bytes_ = 0;
};

}  // namespace cistern
