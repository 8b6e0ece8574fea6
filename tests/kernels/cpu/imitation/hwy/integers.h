// The rest of the stand-in for Highway: the ops on integers that the quantised kernels use.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>

#include "hwy/highway.h"

#define HWY_ARCH_ARM 0  // NOLINT(modernize-macro-to-enum)

namespace hwy::N_IMITATED {

template <typename D>
using RebindToSigned = Tag<int32_t, 16>;
template <typename T, typename D>
using Repartition = Tag<T, 64 / sizeof(T)>;

using IntVector = Vector<int32_t, 16>;
using ByteVector = Vector<uint8_t, 64>;

inline ByteVector Set(Tag<uint8_t, 64> tag, uint8_t value) {
  return BitCast(tag, Set(ScalableTag<uint32_t>(), value * 0x01010101U));
}

template <std::integral T, int kCount>
Vector<T, kCount> operator+(Vector<T, kCount> a, Vector<T, kCount> b) {
  return {a.raw + b.raw};
}
inline WordVector operator|(WordVector a, WordVector b) { return {a.raw | b.raw}; }
inline WordVector operator^(WordVector a, WordVector b) { return {a.raw ^ b.raw}; }
inline WordVector ShiftLeftSame(WordVector v, int bits) { return {v.raw << bits}; }
inline WordVector ShiftRightSame(WordVector v, int bits) { return {v.raw >> bits}; }

[[gnu::noinline]] inline IntVector Max(IntVector a, IntVector b) {
  return FromLanes(ScalableTag<int32_t>(), [&](size_t i) { return std::max(a.raw[i], b.raw[i]); });
}
[[gnu::noinline]] inline IntVector MaxOfLanes(ScalableTag<int32_t> tag, IntVector v) {
  return Set(tag, std::ranges::max(std::bit_cast<std::array<int32_t, 16>>(v)));
}

inline IntVector PromoteTo(ScalableTag<int32_t>, Vector<uint8_t, 16> v) {
  return {__builtin_convertvector(v.raw, Lanes<int32_t, 16>)};
}
inline WordVector PromoteTo(ScalableTag<uint32_t>, Vector<uint16_t, 16> v) {
  return {__builtin_convertvector(v.raw, Lanes<uint32_t, 16>)};
}
inline Vector<uint8_t, 16> TruncateTo(ScalableTag<uint8_t>, WordVector v) {
  return {__builtin_convertvector(v.raw, Lanes<uint8_t, 16>)};
}

[[gnu::noinline]] inline ByteVector LoadDup128(Tag<uint8_t, 64> tag, const uint8_t* from) {
  return FromLanes(tag, [&](size_t i) { return from[i % 16]; });
}

// Each index is into its own 128-bit block.
[[gnu::noinline]] inline ByteVector TableLookupBytes(ByteVector table, ByteVector indices) {
  return FromLanes(Tag<uint8_t, 64>(),
                   [&](size_t i) { return table.raw[(i / 16 * 16) + indices.raw[i]]; });
}

}  // namespace hwy::N_IMITATED
