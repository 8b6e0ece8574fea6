// The 16-bit floating-point formats, as bit patterns. They share no code with Cistern's
// conversions.

#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace cistern::gpusim {

// A GPU converts every NaN to these bits, in both formats.
inline constexpr uint32_t kHalfNan = 0x7fff;

// These two ignore the upper 16 bits, and have no branches so that loops of them vectorise.
inline float FromBf16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

inline float FromF16(uint32_t bits) {
  const int32_t magnitude = bits & 0x7fff;
  const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest, and ties to even.
inline uint32_t ToBf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? kHalfNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds as the floating-point environment says.
template <typename Float>
uint32_t ToF16(Float value) {
  return std::isnan(value) ? kHalfNan : std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

}  // namespace cistern::gpusim
