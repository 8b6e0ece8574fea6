// Reading a PackedMatrix: codes become levels in 16 bits, which is exact, and all else is in f32.
//
// An integer's level is counted here from the middle code, whatever the format's offset. So only
// the code type is compiled in, and a weight is scale * (level + shift) - minimum.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/quantized/packed_matrix.h"

namespace cistern::cuda {

// The levels of a piece: four pairs of neighbours, as Pack() would give them.
using Levels = std::array<uint32_t, kPieceCols / 2>;

constexpr bool IsInteger(CodeType code) {
  return code != CodeType::kTable4 && code != CodeType::kFp8;
}

constexpr uint32_t InBothHalves(uint32_t bits) { return bits * 0x00010001U; }

// The bits of 2^exponent, twice.
template <typename T>
constexpr uint32_t PowerOfTwo(int exponent) {
  return InBothHalves(kIsF16<T> ? (15 + exponent) << 10 : (127 + exponent) << 7);
}

inline constexpr uint32_t kBothSigns = InBothHalves(0x8000);

// a * b + c, for both halves of each.
template <typename T>
__device__ uint32_t MultiplyAddPair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  if constexpr (kIsF16<T>) {  // NOLINT(bugprone-branch-clone): the types differ.
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// The levels of the two integer codes in the lowest bits of each half. Other bits are ignored.
//
// From 2^10 in f16, and from 2^7 in bf16, a step of the last bit is one. So a code that is written
// into such a number is added to it, and one subtraction leaves the level.
template <typename T, int kBits>
__device__ uint32_t IntegerPair(uint32_t codes) {
  constexpr uint32_t kBase = PowerOfTwo<T>(kIsF16<T> ? 10 : 7);
  constexpr uint32_t kMiddle = InBothHalves(1U << (kBits - 1));
  constexpr uint32_t kOne = PowerOfTwo<T>(0);
  if constexpr (kIsF16<T> || kBits < 8) {
    constexpr uint32_t kMask = InBothHalves((1U << kBits) - 1);
    return MultiplyAddPair<T>((codes & kMask) | kBase, kOne, kBothSigns | kBase | kMiddle);
  } else {
    // bf16 has room for only seven bits. The eighth chooses between subtracting 128 and 256.
    return MultiplyAddPair<T>((codes & InBothHalves(0x7F)) | kBase, kOne,
                              (codes & kMiddle) ^ (kBothSigns | kBase | kMiddle));
  }
}

// The two E4M3 codes in the high byte of each half. Their bits are moved to T's fields, and a
// product then corrects the exponent's bias, which is right for subnormal codes too.
template <typename T>
__device__ uint32_t Fp8Pair(uint32_t codes) {
  const uint32_t magnitudes = (codes & InBothHalves(0x7F00)) >> (kIsF16<T> ? 1U : 4U);
  return MultiplyAddPair<T>((codes & kBothSigns) | magnitudes,
                            PowerOfTwo<T>(kIsF16<T> ? 15 - 7 : 127 - 7), kBothSigns);
}

// Four of kTable4Levels, as the codes of 8-bit integers.
constexpr uint32_t TableWord(int first) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= static_cast<uint32_t>(kTable4Levels[first + i] + 128) << 8 * i;
  return word;
}

inline constexpr uint32_t kTableWord0 = TableWord(0);
inline constexpr uint32_t kTableWord1 = TableWord(4);
inline constexpr uint32_t kTableWord2 = TableWord(8);
inline constexpr uint32_t kTableWord3 = TableWord(12);

// Looks up the four codes in the low half of `codes`: in both halves of the table, and then each
// code's top bit chooses.
__device__ inline uint32_t LookUpFour(uint32_t codes) {
  const uint32_t indexes = codes & 0x7777U;
  return __byte_perm(__byte_perm(kTableWord0, kTableWord1, indexes),
                     __byte_perm(kTableWord2, kTableWord3, indexes),
                     0x3210U | ((codes & 0x8888U) >> 1U));
}

// The levels of a piece of a tile's row. `row_stride` is as in PackedMatrix.
template <typename T, CodeType kCode>
__device__ Levels LoadLevels(const std::byte* tile, int row_stride, int row, int piece) {
  constexpr int kBits = BitsOf(kCode);
  const auto word_at = [tile](int offset) {
    return *reinterpret_cast<const uint32_t*>(tile + offset);
  };
  Levels levels;
  if constexpr (kBits == 8) {
    const auto bytes =
        *reinterpret_cast<const uint2*>(tile + (row * row_stride) + (piece * kPieceCols));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = __byte_perm(bytes.x, bytes.y, 0x1100 + (0x2222 * i));
      levels[i] = kCode == CodeType::kFp8 ? Fp8Pair<T>(codes) : IntegerPair<T, 8>(codes);
    }
  } else if constexpr (kCode == CodeType::kTable4) {
    const uint32_t low = word_at(LowBitsOffset(row, piece));
    const uint32_t even = LookUpFour(low);
    const uint32_t odd = LookUpFour(low >> 16U);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      levels[i] = IntegerPair<T, 8>(__byte_perm(even, odd, 0x4400 + (0x1111 * i)));
    }
  } else {
    const uint32_t low = word_at(LowBitsOffset(row, piece));
    const HighBits place = HighBitsOf(kBits, row, piece);
    const uint32_t high = kBits > 4 ? word_at(place.offset) >> place.shift : 0;
    constexpr uint32_t kLowMask = InBothHalves(15);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      levels[i] =
          IntegerPair<T, kBits>(((low >> 4 * i) & kLowMask) | ((high >> 4 * i << 4) & ~kLowMask));
    }
  }
  return levels;
}

// What turns one group's levels into weights.
struct Factors {
  float scale = 0;
  float shift = 0;
  float minimum = 0;
};

// Both indexes count numbers, not bytes.
template <typename Index>
__device__ Factors LoadFactors(const PackedMatrix& matrix, const PackedNumbers& numbers,
                               Index span_index, Index group_index) {
  const QuantFormat& format = matrix.format;
  const auto load = [&](const std::byte* list, const std::byte* steps) {
    float number = 0;
    if (format.scale_type == DType::kF32) {
      number = reinterpret_cast<const float*>(list)[span_index];
    } else {
      const uint32_t bits = reinterpret_cast<const uint16_t*>(list)[span_index];
      number = format.scale_type == DType::kF16 ? Unpack<F16>(bits).x : Unpack<Bf16>(bits).x;
    }
    if (!format.has_steps) return number;
    return number * static_cast<float>(reinterpret_cast<const int8_t*>(steps)[group_index]);
  };
  Factors factors = {.scale = load(numbers.scales, numbers.steps)};
  if (format.offset == OffsetType::kNone) return factors;
  int zero_point = 0;
  if (format.offset == OffsetType::kMinimum) {
    factors.minimum = load(numbers.minimums, numbers.minimum_steps);
  } else {
    zero_point = reinterpret_cast<const uint8_t*>(numbers.zero_points)[span_index];
  }
  factors.shift = static_cast<float>((1 << (matrix.bits - 1)) - zero_point);
  return factors;
}

}  // namespace cistern::cuda
