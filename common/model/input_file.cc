#include "common/model/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/os/read_at.h"

namespace cistern {

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return SystemError(errno, path.string());
  InputFile file(path, descriptor);
  struct stat info{};
  if (fstat(descriptor, &info) != 0) return SystemError(errno, path.string());
  if (!S_ISREG(info.st_mode)) return Invalid("{}: not a regular file", path.string());
  file.size_bytes_ = info.st_size;
  return file;
}

absl::StatusOr<std::vector<InputFile>> InputFile::OpenAll(
    std::span<const std::filesystem::path> paths) {
  std::vector<InputFile> files;
  for (const std::filesystem::path& path : paths) {
    ASSIGN_OR_RETURN(InputFile file, Open(path));
    files.push_back(std::move(file));
  }
  return files;
}

InputFile::~InputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status InputFile::Read(int64_t offset_bytes, std::span<std::byte> out) const {
  const int64_t size = ReadAt(descriptor_, offset_bytes, out);
  if (size < 0) return SystemError(errno, path_.string());
  if (size == std::ssize(out)) return absl::OkStatus();
  return Invalid("{}: cut short before byte {}", path_.string(), offset_bytes + size + 1);
}

absl::StatusOr<std::string> InputFile::ReadStart(int64_t size_bytes) const {
  std::string start(std::min(size_bytes, size_bytes_), '\0');
  RETURN_IF_ERROR(Read(0, std::as_writable_bytes(std::span(start))));
  return start;
}

}  // namespace cistern
