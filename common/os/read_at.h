#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

namespace cistern {

// pread without short reads: it returns fewer bytes than `out` holds only at the end of the file.
// On failure it returns -1 and sets errno.
inline int64_t ReadAt(int descriptor, int64_t offset_bytes, std::span<std::byte> out) {
  int64_t num_read = 0;
  while (!out.empty()) {
    const ssize_t size = pread(descriptor, out.data(), out.size(), offset_bytes + num_read);
    if (size == 0) break;
    if (size > 0) {
      num_read += size;
      out = out.subspan(size);
    } else if (errno != EINTR) {
      return -1;
    }
  }
  return num_read;
}

}  // namespace cistern
