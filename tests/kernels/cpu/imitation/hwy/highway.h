// Stands in for Highway: the part that the kernels use, with AVX-512's sixteen lanes, on the
// compiler's own vectors. So the kernels take the shapes that they have on AVX-512 on any CPU.
// MulAdd rounds twice, as in Highway's portable target.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "hwy/base.h"

// NOLINTBEGIN(modernize-macro-to-enum): the kernels test them in #if.
#define HWY_AVX3 1
#define HWY_EMU128 2
#define HWY_TARGET HWY_AVX3
#define HWY_NAMESPACE N_IMITATED
#define HWY_ONCE 1
// NOLINTEND(modernize-macro-to-enum)
#define HWY_ATTR
#define HWY_BEFORE_NAMESPACE() static_assert(true)
#define HWY_AFTER_NAMESPACE() static_assert(true)
#define HWY_EXPORT(function) static_assert(true)
#define HWY_DYNAMIC_DISPATCH(function) HWY_NAMESPACE::function

namespace hwy {

inline const char* TargetName(int64_t /*target*/) { return "imitation"; }

namespace N_IMITATED {

template <typename T, int kCount>
using Lanes [[gnu::vector_size(kCount * sizeof(T))]] = T;

template <typename T, int kCount>
struct Vector {
  Lanes<T, kCount> raw;
};

template <>
struct Vector<float16_t, 16> {
  Lanes<uint16_t, 16> raw;
};

// All bits of a lane are set, or none.
struct Mask {
  Lanes<int32_t, 16> raw;
};

template <typename T, int kCount>
struct Tag {
  using Lane = T;
  using Type = Vector<T, kCount>;
};

template <typename T>
using ScalableTag = Tag<T, 16>;
template <typename D>
using TFromD = D::Lane;
template <typename D>
using Half = Tag<TFromD<D>, sizeof(typename D::Type) / sizeof(TFromD<D>) / 2>;
template <typename T, typename D>
using Rebind = Tag<T, 16>;
template <typename D>
using RebindToUnsigned = Tag<uint32_t, 16>;
template <typename D>
using Vec = D::Type;

using FloatVector = Vector<float, 16>;
using WordVector = Vector<uint32_t, 16>;

template <typename T, int kCount>
constexpr size_t MaxLanes(Tag<T, kCount>) {
  return kCount;
}

// Lane i of the result is lane(i).
template <typename D>
Vec<D> FromLanes(D tag, const auto& lane) {
  Vec<D> v;
  for (size_t i = 0; i < MaxLanes(tag); ++i) v.raw[i] = lane(i);
  return v;
}

template <typename D>
Vec<D> BitCast(D, auto v) {
  return {reinterpret_cast<decltype(Vec<D>::raw)>(v.raw)};
}

template <typename D>
Vec<D> Set(D tag, typename D::Lane value) {
  return BitCast(tag, WordVector{Lanes<uint32_t, 16>{} + std::bit_cast<uint32_t>(value)});
}
template <typename D>
Vec<D> Zero(D) {
  return Vec<D>();
}
inline FloatVector Inf(ScalableTag<float> tag) { return Set(tag, INFINITY); }
inline FloatVector Iota(ScalableTag<float> tag, float first) {
  return FromLanes(tag, [&](size_t i) { return first + static_cast<float>(i); });
}

template <typename D>
Vec<D> LoadU(D, const typename D::Lane* from) {
  Vec<D> v;
  std::memcpy(&v, from, sizeof(v));
  return v;
}
template <typename D>
void StoreU(const Vec<D>& v, D, typename D::Lane* to) {
  std::memcpy(to, &v, sizeof(v));
}
template <typename D>
void Stream(const Vec<D>& v, D tag, typename D::Lane* to) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof(v) != 0) __builtin_trap();
  StoreU(v, tag, to);
}

inline float ExtractLane(FloatVector v, size_t i) { return v.raw[i]; }
inline float GetLane(FloatVector v) { return v.raw[0]; }

inline FloatVector operator+(FloatVector a, FloatVector b) { return {a.raw + b.raw}; }
inline FloatVector operator-(FloatVector a, FloatVector b) { return {a.raw - b.raw}; }
inline FloatVector operator*(FloatVector a, FloatVector b) { return {a.raw * b.raw}; }
inline FloatVector operator/(FloatVector a, FloatVector b) { return {a.raw / b.raw}; }
inline FloatVector& operator+=(FloatVector& a, FloatVector b) { return a = a + b; }
inline FloatVector& operator*=(FloatVector& a, FloatVector b) { return a = a * b; }
inline FloatVector Sub(FloatVector a, FloatVector b) { return a - b; }
inline FloatVector Neg(FloatVector v) { return {-v.raw}; }
inline FloatVector MulAdd(FloatVector a, FloatVector b, FloatVector c) { return (a * b) + c; }
inline FloatVector NegMulAdd(FloatVector a, FloatVector b, FloatVector c) { return c - (a * b); }

inline WordVector operator+(WordVector a, WordVector b) { return {a.raw + b.raw}; }
inline WordVector operator&(WordVector a, WordVector b) { return {a.raw & b.raw}; }
template <int kBits>
WordVector ShiftLeft(WordVector v) {
  return {v.raw << kBits};
}
template <int kBits>
WordVector ShiftRight(WordVector v) {
  return {v.raw >> kBits};
}

inline Lanes<uint32_t, 16> BitsOf(FloatVector v) { return std::bit_cast<WordVector>(v).raw; }
inline FloatVector WithBits(Lanes<uint32_t, 16> bits) { return std::bit_cast<FloatVector>(bits); }
inline FloatVector And(FloatVector a, FloatVector b) { return WithBits(BitsOf(a) & BitsOf(b)); }
inline FloatVector Or(FloatVector a, FloatVector b) { return WithBits(BitsOf(a) | BitsOf(b)); }
inline FloatVector Abs(FloatVector v) { return WithBits(BitsOf(v) & 0x7FFFFFFFU); }

[[gnu::noinline]] inline Mask operator<(FloatVector a, FloatVector b) { return {a.raw < b.raw}; }
[[gnu::noinline]] inline Mask operator>=(FloatVector a, FloatVector b) { return {a.raw >= b.raw}; }
inline Mask operator>(FloatVector a, FloatVector b) { return b < a; }
inline Mask IsFinite(FloatVector v) { return Abs(v) < Inf(ScalableTag<float>()); }
inline Mask IsNaN(FloatVector v) { return {~(Abs(v) >= FloatVector{}).raw}; }
inline Mask And(Mask a, Mask b) { return {a.raw & b.raw}; }
inline Mask TestBit(WordVector v, WordVector bit) { return {(v.raw & bit.raw) != 0}; }
template <typename T>
Mask RebindMask(ScalableTag<T>, Mask mask) {
  return mask;
}

inline intptr_t FindFirstTrue(ScalableTag<float>, Mask mask) {
  for (int i = 0; i < 16; ++i) {
    if (mask.raw[i] != 0) return i;
  }
  return -1;
}
inline bool AllFalse(ScalableTag<float> tag, Mask mask) { return FindFirstTrue(tag, mask) < 0; }

template <typename V>
V IfThenElse(Mask mask, V yes, V no) {
  const auto bits = [](V v) { return std::bit_cast<Mask>(v).raw; };
  return std::bit_cast<V>((mask.raw & bits(yes)) | (~mask.raw & bits(no)));
}
inline FloatVector IfThenElseZero(Mask mask, FloatVector yes) {
  return IfThenElse(mask, yes, FloatVector());
}
inline FloatVector IfThenZeroElse(Mask mask, FloatVector no) {
  return IfThenElse(mask, FloatVector(), no);
}

// As on x86, the second operand wins if either is NaN.
inline FloatVector Max(FloatVector a, FloatVector b) { return IfThenElse(a > b, a, b); }
inline FloatVector Min(FloatVector a, FloatVector b) { return IfThenElse(a < b, a, b); }
inline FloatVector Clamp(FloatVector v, FloatVector low, FloatVector high) {
  return Min(Max(low, v), high);
}

// Folds halves together until one lane is left, and gives every lane that.
FloatVector Reduce(FloatVector v, const auto& fold) {
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) v.raw[i] = fold(v.raw[i], v.raw[i + half]);
  }
  return Set(ScalableTag<float>(), v.raw[0]);
}
[[gnu::noinline]] inline FloatVector SumOfLanes(ScalableTag<float>, FloatVector v) {
  return Reduce(v, [](float a, float b) { return a + b; });
}
[[gnu::noinline]] inline FloatVector MaxOfLanes(ScalableTag<float>, FloatVector v) {
  return Reduce(v, [](float a, float b) { return a > b ? a : b; });
}

template <typename D>
[[gnu::noinline]] Vec<D> Combine(D tag, Vec<Half<D>> upper, Vec<Half<D>> lower) {
  const size_t half = MaxLanes(tag) / 2;
  return FromLanes(tag, [&](size_t i) { return (i < half ? lower : upper).raw[i % half]; });
}

// Takes the lower (0) or upper (1) half of each 128-bit block.
template <typename D>
[[gnu::noinline]] Vec<D> Interleave(D tag, Vec<D> a, Vec<D> b, size_t half) {
  constexpr size_t kBlock = 16 / sizeof(TFromD<D>);
  return FromLanes(tag, [&](size_t i) {
    const size_t in_block = i % kBlock;
    return (i % 2 == 0 ? a : b).raw[i - in_block + (half * kBlock / 2) + (in_block / 2)];
  });
}
template <typename D>
Vec<D> InterleaveLower(D tag, Vec<D> a, Vec<D> b) {
  return Interleave(tag, a, b, 0);
}
template <typename D>
Vec<D> InterleaveUpper(D tag, Vec<D> a, Vec<D> b) {
  return Interleave(tag, a, b, 1);
}

inline Vector<uint16_t, 16> TruncateTo(ScalableTag<uint16_t> tag, WordVector v) {
  return FromLanes(tag, [&](size_t i) { return static_cast<uint16_t>(v.raw[i]); });
}

inline Vector<int32_t, 16> PromoteTo(ScalableTag<int32_t>, Vector<int8_t, 16> v) {
  return {__builtin_convertvector(v.raw, Lanes<int32_t, 16>)};
}
inline FloatVector ConvertTo(ScalableTag<float>, Vector<int32_t, 16> v) {
  return {__builtin_convertvector(v.raw, Lanes<float, 16>)};
}

// These two are in highway.cc.
FloatVector PromoteTo(ScalableTag<float>, const Vector<float16_t, 16>& v);
Vector<float16_t, 16> DemoteTo(ScalableTag<float16_t>, FloatVector v);

}  // namespace N_IMITATED
}  // namespace hwy
