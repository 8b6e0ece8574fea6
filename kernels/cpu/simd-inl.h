// Vector helpers. Highway includes this once for each instruction set, which the guard allows.
#if defined(CISTERN_KERNELS_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_SIMD_INL_H_
#undef CISTERN_KERNELS_CPU_SIMD_INL_H_
#else
#define CISTERN_KERNELS_CPU_SIMD_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "hwy/highway.h"

// Unrolls a loop over an array of vectors, so that the array can live in registers.
#define CISTERN_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;

inline constexpr int kLanes = hn::MaxLanes(Floats());

// The most rows of a Tile two vectors wide that leave registers for its operands.
inline constexpr int kMaxTileRows = kLanes == 16 ? 8 : 6;

inline const char* TargetName() {
  return HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
}

// The bits of a 16-bit number.
enum class F16 : uint16_t {};
enum class Bf16 : uint16_t {};

HWY_INLINE Vec Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vec Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vec v, float* to) { hn::StoreU(v, Floats(), to); }
HWY_INLINE void PrefetchToL2(const void* address) {
  __builtin_prefetch(address, /*rw=*/0, /*locality=*/2);
}
HWY_INLINE float Sum(Vec v) { return hn::GetLane(hn::SumOfLanes(Floats(), v)); }
HWY_INLINE float Largest(Vec v) { return hn::GetLane(hn::MaxOfLanes(Floats(), v)); }

#if HWY_TARGET == HWY_EMU128

// Highway's emulated conversions truncate, and turn infinities and NaNs into finite numbers.
HWY_INLINE Vec Load(const F16* from) {
  const Words words;
  const auto bits = hn::PromoteTo(
      words, hn::LoadU(hn::Rebind<uint16_t, Floats>(), reinterpret_cast<const uint16_t*>(from)));
  const Vec shifted = hn::BitCast(Floats(), hn::ShiftLeft<13>(bits & hn::Set(words, 0x7FFF)));
  const Vec magnitude = shifted * Splat(0x1p112F);
  const Vec special = hn::IfThenElseZero(magnitude >= Splat(0x1p16F), hn::Inf(Floats()));
  return hn::CopySignToAbs(hn::Or(magnitude, special),
                           hn::BitCast(Floats(), hn::ShiftLeft<16>(bits)));
}

HWY_INLINE void StoreInRange(Vec v, F16* to) {
  const Words words;
  // Adding 2^13 times a number's leading power of two rounds it to 11 bits, ties to even.
  const Vec power = hn::Max(hn::And(v, hn::Inf(Floats())), Splat(0x1p-14F)) * Splat(0x1p13F);
  const Vec rounded = (hn::Abs(v) + power) - power;
  const auto finite = hn::ShiftRight<13>(hn::BitCast(words, rounded * Splat(0x1p-112F)));
  const auto bits =
      hn::IfThenElse(hn::RebindMask(words, hn::IsFinite(v)), finite, hn::Set(words, 0x7E00)) |
      hn::ShiftLeft<15>(hn::ShiftRight<31>(hn::BitCast(words, v)));
  const hn::Rebind<uint16_t, Floats> halves;
  hn::StoreU(hn::TruncateTo(halves, bits), halves, reinterpret_cast<uint16_t*>(to));
}

#else

using Halves = hn::Rebind<hwy::float16_t, Floats>;

HWY_INLINE Vec Load(const F16* from) {
  return hn::PromoteTo(Floats(),
                       hn::LoadU(Halves(), reinterpret_cast<const hwy::float16_t*>(from)));
}

HWY_INLINE void StoreInRange(Vec v, F16* to) {
  hn::StoreU(hn::DemoteTo(Halves(), v), Halves(), reinterpret_cast<hwy::float16_t*>(to));
}

#endif

// Rounds to nearest. What is finite stays finite, and what is not stays so.
HWY_INLINE void Store(Vec v, F16* to) {
  const Vec limit = Splat(65504.0F);
  StoreInRange(hn::IfThenElse(hn::IsFinite(v), hn::Clamp(v, hn::Neg(limit), limit), v), to);
}

// A bf16 is the top half of a float. These widen one half or the other of each lane.
HWY_INLINE Vec LowBf16(Vec v) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::BitCast(Words(), v)));
}
HWY_INLINE Vec HighBf16(Vec v) {
  return hn::And(v, hn::BitCast(Floats(), hn::Set(Words(), 0xFFFF0000U)));
}

// Rounds to nearest, ties to even. What is not finite stays so.
HWY_INLINE void Store(Vec v, Bf16* to) {
  const Words words;
  const auto bits = hn::BitCast(words, v);
  const auto odd = hn::ShiftRight<16>(bits) & hn::Set(words, 1);
  const auto rounded = hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(v)), hn::Set(words, 0x7FC0),
                                      hn::ShiftRight<16>(bits + odd + hn::Set(words, 0x7FFF)));
  const hn::Rebind<uint16_t, Floats> halves;
  hn::StoreU(hn::TruncateTo(halves, rounded), halves, reinterpret_cast<uint16_t*>(to));
}

// These two touch no more than `count` numbers, which may be any positive number.
HWY_INLINE Vec LoadUpTo(int count, const float* from, float padding = 0) {
  if (HWY_LIKELY(count >= kLanes)) return Load(from);
  std::array<float, kLanes> lanes;
  lanes.fill(padding);
  std::copy_n(from, count, lanes.data());
  return Load(lanes.data());
}

template <typename Stored>
HWY_INLINE void StoreUpTo(int count, Vec v, Stored* to) {
  if (HWY_LIKELY(count >= kLanes)) {
    Store(v, to);
    return;
  }
  std::array<Stored, kLanes> lanes;
  Store(v, lanes.data());
  std::copy_n(lanes.data(), count, to);
}

// e^x for x <= 0, to a few units in the last place. It is exactly 1 at 0, exactly 0 where it would
// be subnormal, and NaN for NaN.
HWY_INLINE Vec Exp(Vec x) {
  // x = n ln 2 + r. Adding `shifter` rounds n, and leaves the exponent field of 2^n in the low
  // bits.
  const Vec shifter = Splat(0x1.8p23F + 127);
  const Vec shifted = hn::MulAdd(x, Splat(0x1.715476p0F), shifter);
  const Vec n = shifted - shifter;
  const Vec r = hn::NegMulAdd(n, Splat(0x1.7f7d1cp-20F), hn::NegMulAdd(n, Splat(0x1.62e4p-1F), x));
  // A minimax fit of e^r on [-ln 2 / 2, ln 2 / 2].
  Vec series = hn::MulAdd(Splat(0.00829028897F), r, Splat(0.0418981202F));
  series = hn::MulAdd(series, r, Splat(0.166676372F));
  series = hn::MulAdd(series, r, Splat(0.499991477F));
  series = hn::MulAdd(series, r, Splat(0.999999702F));
  series = hn::MulAdd(series, r, Splat(1));
  const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), shifted)));
  return hn::IfThenZeroElse(x < Splat(-87), series * power);
}

struct FloatUnit {
  static HWY_INLINE Vec MulAdd(Vec a, Vec b, Vec sums) { return hn::MulAdd(a, b, sums); }
};

// A block of a matrix product, held in registers. Each lane is one output and takes its terms in
// the order given, so an output's bits do not depend on the shape of the tile or its place there.
template <int kRows, int kVectors, typename Unit>
struct Tile {
  // An implicit constructor would lack the target's attributes, and could not make NEON's vectors.
  HWY_INLINE Tile() {}  // NOLINT(modernize-use-equals-default)

  HWY_INLINE void Clear() {
    CISTERN_UNROLL for (int r = 0; r < kRows; ++r) {
      CISTERN_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(Floats());
    }
  }

  HWY_INLINE void Read(const float* from, ptrdiff_t stride) {
    CISTERN_UNROLL for (int r = 0; r < kRows; ++r, from += stride) {
      CISTERN_UNROLL for (ptrdiff_t v = 0; v < kVectors; ++v) sums[r][v] =
          Load(from + (v * kLanes));
    }
  }

  // Adds column[r * stride] * factor(v) to each sum. Only the shorter side's operands are held at
  // once, as the sums leave few registers free.
  template <typename Factor>
  HWY_INLINE void AddProducts(const float* column, ptrdiff_t stride, const Factor& factor) {
    if constexpr (kVectors <= kRows) {
      Vec factors[kVectors];
      CISTERN_UNROLL for (int v = 0; v < kVectors; ++v) factors[v] = factor(v);
      CISTERN_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec x = Splat(column[r * stride]);
        CISTERN_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Unit::MulAdd(x, factors[v], sums[r][v]);
        }
      }
    } else {
      Vec xs[kRows];
      CISTERN_UNROLL for (int r = 0; r < kRows; ++r) xs[r] = Splat(column[r * stride]);
      CISTERN_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec y = factor(v);
        CISTERN_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] =
            Unit::MulAdd(xs[r], y, sums[r][v]);
      }
    }
  }

  // Stores the sums, or with `add`, adds them to what is there.
  HWY_INLINE void Write(float* to, ptrdiff_t stride, bool add = false) const {
    CISTERN_UNROLL for (int r = 0; r < kRows; ++r, to += stride) {
      CISTERN_UNROLL for (ptrdiff_t v = 0; v < kVectors; ++v) {
        float* lanes = to + (v * kLanes);
        Store(add ? Load(lanes) + sums[r][v] : sums[r][v], lanes);
      }
    }
  }

  Vec sums[kRows][kVectors];
};

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
