#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/model/input_file.h"
#include "common/status.h"
#include "common/units.h"

namespace cistern {

// Takes GGUF's fields from bytes [begin, end) of a file, through a small buffer. After the first
// failure every field reads as zero or as empty, so `status` need only be checked once for each
// record. A field that runs past the end fails with OUT_OF_RANGE.
class GgufFieldReader {
 public:
  GgufFieldReader(const InputFile& file, int64_t begin, int64_t end)
      : file_(file), position_(begin), end_(end), buffer_position_(begin) {}

  // Valid until the next call.
  std::string_view Bytes(uint64_t size) {
    const int64_t begin = position_;
    Skip(size);
    if (status_.ok() && position_ > buffer_position_ + std::ssize(buffer_)) {
      buffer_position_ = begin;
      buffer_.resize(std::max(position_ - begin, std::min(kBufferBytes, end_ - begin)));
      status_ = file_.Read(begin, std::as_writable_bytes(std::span(buffer_)));
    }
    if (!status_.ok()) return {};
    return std::string_view(buffer_).substr(begin - buffer_position_, size);
  }

  void Skip(uint64_t size) {
    if (!status_.ok()) return;
    if (size <= static_cast<uint64_t>(end_ - position_)) {
      position_ += static_cast<int64_t>(size);
      return;
    }
    constexpr uint64_t kBeyondAnyFile = uint64_t{1} << 60;
    position_ += static_cast<int64_t>(std::min(size, kBeyondAnyFile));
    status_ = absl::OutOfRangeError("a field runs past the end");
  }

  template <typename Number>
  Number Take() {
    static_assert(std::endian::native == std::endian::little);
    Number number = 0;
    Bytes(sizeof(number)).copy(reinterpret_cast<char*>(&number), sizeof(number));
    return number;
  }

  // Where the last field ends, even if that is past the end.
  int64_t position() const { return position_; }
  const absl::Status& status() const { return status_; }

 private:
  static constexpr int64_t kBufferBytes = 64 * kKiB;

  const InputFile& file_;
  int64_t position_;
  int64_t end_;
  std::string buffer_;
  int64_t buffer_position_;
  absl::Status status_;
};

}  // namespace cistern
