#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace cistern {

// Takes fields from the front of some bytes. A field that runs past their end reads as zero or as
// empty, so `overran` need only be checked once for each record.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view Bytes(uint64_t size) {
    if (size > rest_.size()) {
      overran_ = true;
      rest_ = {};
      return {};
    }
    const std::string_view field = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return field;
  }

  void Skip(uint64_t size) { Bytes(size); }

  // Little-endian.
  template <typename Number>
  Number Take() {
    static_assert(std::endian::native == std::endian::little);
    Number number = 0;
    Bytes(sizeof(number)).copy(reinterpret_cast<char*>(&number), sizeof(number));
    return number;
  }

  std::string_view rest() const { return rest_; }
  bool overran() const { return overran_; }

 private:
  std::string_view rest_;
  bool overran_ = false;
};

}  // namespace cistern
