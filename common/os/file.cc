#include "common/os/file.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "common/utf8.h"

namespace cistern {

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return SystemError(errno, path.string());
  const absl::Cleanup close_file = [file] { close(file); };

  // The size is only a hint: files under /proc and /sys report none.
  std::string contents;
  if (struct stat info{}; fstat(file, &info) == 0 && S_ISREG(info.st_mode)) {
    contents.reserve(info.st_size);
  }
  std::array<char, 16384> buffer;
  while (true) {
    const ssize_t size = read(file, buffer.data(), buffer.size());
    if (size == 0) return contents;
    if (size > 0) {
      contents.append(buffer.data(), size);
    } else if (errno != EINTR) {
      return SystemError(errno, path.string());
    }
  }
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string text, ReadFile(path));
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return Invalid("{}: is saved as UTF-16; save it as UTF-8", path.string());
  }
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

}  // namespace cistern
