#include "scheduler/batch/temporary_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string>

#include "common/os/read_at.h"

namespace cistern {
namespace {

std::string Folder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/tmp";
}

absl::Status Failure() {
  const int error_number = errno;
  return SystemError(error_number, fmt::format("cannot use a temporary file in {}", Folder()));
}

}  // namespace

absl::StatusOr<TemporaryFile> TemporaryFile::Create() {
  std::string path = Folder() + "/cistern-batch-XXXXXX";
  Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) return Failure();
  unlink(path.c_str());
  return TemporaryFile(std::move(file));
}

absl::Status TemporaryFile::Read(int64_t offset_bytes, std::span<std::byte> bytes) const {
  const int64_t size = ReadAt(file_.get(), offset_bytes, bytes);
  if (size < 0) return Failure();
  std::ranges::fill(bytes.subspan(size), std::byte{0});
  return absl::OkStatus();
}

absl::Status TemporaryFile::Write(int64_t offset_bytes, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t size = pwrite(file_.get(), bytes.data(), bytes.size(), offset_bytes);
    if (size < 0) return Failure();
    bytes = bytes.subspan(size);
    offset_bytes += size;
  }
  return absl::OkStatus();
}

}  // namespace cistern
