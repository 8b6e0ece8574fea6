// The numbers in an 8-bit KV pool, on any back end.
//
// One token's key in one head is a byte for each element and a CodeScale, and so is its value. Both
// depend on that token alone.
//
// A key with a few very large channels would leave the other channels only a few codes. So each key
// is first multiplied by a Hadamard matrix, which spreads every channel over a run of elements.
// Queries are multiplied by the same matrix. It is orthogonal, so no score changes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "common/kv_format.h"

namespace cistern {

constexpr bool HasCodes(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
    case KvFormat::kF16:
    case KvFormat::kF32:
      return false;
    case KvFormat::kInt8:
    case KvFormat::kFp8:
      return true;
  }
  return false;
}

// The size of the Hadamard matrix: the largest power of two that divides the head.
constexpr int HadamardSize(int head_size) { return head_size & -head_size; }

// An element is its code's number times the scale, plus the offset. Both are bf16.
struct CodeScale {
  // For a key or value with an element that is not finite. All of its elements become NaN.
  static constexpr CodeScale NotFinite() { return {0x7FC0}; }

  // For finite elements from `least` to `most`. E4M3 is densest around zero, so it has no offset.
  static constexpr CodeScale For(KvFormat format, float least, float most) {
    const bool fp8 = format == KvFormat::kFp8;
    const CodeScale centre = {fp8 ? 0 : RoundToBf16((least / 2) + (most / 2)) << 16U};
    const float reach = std::max(most - centre.offset(), centre.offset() - least);
    // With this floor, the scale's inverse is finite.
    const float scale = std::max(reach * (fp8 ? 1 / 448.0F : 1 / 127.0F), 0x1p-100F);
    return {centre.bits | RoundToBf16(scale)};
  }

  constexpr float scale() const { return std::bit_cast<float>(bits << 16U); }
  constexpr float offset() const { return std::bit_cast<float>(bits & 0xFFFF0000U); }

  uint32_t bits;

 private:
  static constexpr uint32_t RoundToBf16(float value) {
    return (std::bit_cast<uint32_t>(value) + 0x8000U) >> 16U;
  }
};

// These two give the code nearest to (element - offset) / scale. A scale is rounded by less than
// one part in 256, so that number never rounds past the largest code.
constexpr uint8_t Int8Code(float number) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(number + 0x1.8p23F));
}

// A subnormal E4M3 number would be slow to widen on some CPUs, so it becomes zero. It is less than
// 1 / 28,000 of the largest element.
constexpr uint8_t Fp8Code(float number) {
  const auto bits = std::bit_cast<uint32_t>(number);
  const uint32_t rounded = ((bits & 0x7FFFFFFFU) + 0x7FFFFU + ((bits >> 20U) & 1U)) >> 20U;
  constexpr uint32_t kBiasGap = 120 << 3;
  return rounded < kBiasGap + 8 ? 0 : ((bits >> 24U) & 0x80U) | (rounded - kBiasGap);
}

// To widen an E4M3 code to a float: extend its sign, shift it left, mask it and multiply it.
inline constexpr int kFp8Shift = 20;
inline constexpr uint32_t kFp8Mask = 0x87F00000U;
inline constexpr float kFp8Factor = 0x1p120F;

}  // namespace cistern
