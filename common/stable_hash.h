#pragma once

#include <cstdint>
#include <string_view>

namespace cistern {

// 64-bit FNV-1a, for telling apart things that were mixed up by accident. Its values are stored in
// users' files, so it must never change.
class StableHash {
 public:
  constexpr StableHash& Add(std::string_view bytes) {
    for (const char byte : bytes) value_ = (value_ ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
    return *this;
  }
  constexpr uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0xCBF29CE484222325;
};

}  // namespace cistern
