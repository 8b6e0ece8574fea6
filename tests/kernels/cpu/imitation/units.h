// What the imitations of the units for bf16 and for bytes share.
#pragma once

#include <bit>
#include <cstdint>

namespace cistern::imitation {

// Which bf16 units the imitated CPU has.
bool HasAvx512Bf16();
bool HasAmx();

inline float FlushToZero(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits & 0x7F800000U) == 0 ? std::bit_cast<float>(bits & 0x80000000U) : value;
}

// Half 0 is the low one. Two bf16 numbers have an exact product, so nothing needs fusing.
inline float AddProductOfHalves(uint32_t a, uint32_t b, int half, float sum) {
  const auto widen = [&](uint32_t pair) {
    return FlushToZero(std::bit_cast<float>(pair >> (16 * half) << 16U));
  };
  return FlushToZero(FlushToZero(sum) + (widen(a) * widen(b)));
}

// The sum of the four products of unsigned bytes and signed ones.
inline int DotOfBytes(uint32_t unsigned_bytes, uint32_t signed_bytes) {
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    sum +=
        static_cast<uint8_t>(unsigned_bytes >> shift) * static_cast<int8_t>(signed_bytes >> shift);
  }
  return sum;
}

}  // namespace cistern::imitation
