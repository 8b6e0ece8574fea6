// Arithmetic on pairs of bf16 numbers. A pair has the size of a float, with its first number in the
// low half, and travels in a float or a Vec's lane as bits.
#if defined(CISTERN_KERNELS_CPU_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_PAIRS_INL_H_
#undef CISTERN_KERNELS_CPU_PAIRS_INL_H_
#else
#define CISTERN_KERNELS_CPU_PAIRS_INL_H_
#endif

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/simd-inl.h"

#if HWY_TARGET == HWY_AVX3
#include "kernels/cpu/avx512_bf16.h"
#endif

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

// Two ways to compute with pairs. Each is also the type of a pair in memory, and a Tile's Unit.
//
// This one takes the pairs apart, on any CPU. It is slower than arithmetic in f32.
struct PortablePair {
  static HWY_INLINE Vec MulAdd(Vec a, Vec b, Vec sums) {
    sums = hn::MulAdd(HighBf16(a), HighBf16(b), sums);
    return hn::MulAdd(LowBf16(a), LowBf16(b), sums);
  }

  // Writes the kLanes pairs of `first` and then `second`.
  static HWY_INLINE void Store(Vec first, Vec second, float* to) {
    std::array<Bf16, size_t{2} * kLanes> numbers;
    HWY_NAMESPACE::Store(first, numbers.data());
    HWY_NAMESPACE::Store(second, numbers.data() + kLanes);
    std::memcpy(to, numbers.data(), sizeof(numbers));
  }

  uint32_t bits;
};

#if HWY_TARGET == HWY_AVX3
// This one needs AVX-512 BF16.
struct NativePair {
  static HWY_INLINE Vec MulAdd(Vec a, Vec b, Vec sums) {
    return Vec{avx512_bf16::AddDots(a.raw, b.raw, sums.raw)};
  }

  static HWY_INLINE void Store(Vec first, Vec second, float* to) {
    HWY_NAMESPACE::Store(Vec{avx512_bf16::RoundToPairs(first.raw, second.raw)}, to);
  }

  uint32_t bits;
};
#endif

template <typename Stored>
concept IsPair = requires(Stored stored) { stored.bits; };

// How many numbers one Stored holds, and the unit that multiplies them.
template <typename Stored>
inline constexpr int kNumbersIn = IsPair<Stored> ? 2 : 1;
template <typename Stored>
using UnitOf = std::conditional_t<IsPair<Stored>, Stored, FloatUnit>;

template <IsPair Pair>
HWY_INLINE Vec Load(const Pair* from) {
  return hn::BitCast(Floats(), hn::LoadU(Words(), &from->bits));
}

// Rounds `count` numbers to pairs, and fills the last vector of those with zeros. `to` may be
// `from`.
template <IsPair Pair>
HWY_INLINE void RoundToPairs(const float* from, int count, float* to) {
  int i = 0;
  for (; i + (2 * kLanes) <= count; i += 2 * kLanes, to += kLanes) {
    Pair::Store(Load(from + i), Load(from + i + kLanes), to);
  }
  if (const int rest = count - i; rest > 0) {
    Pair::Store(LoadUpTo(rest, from + i),
                rest > kLanes ? LoadUpTo(rest - kLanes, from + i + kLanes) : Splat(0), to);
  }
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
