// Rounds numbers to the levels of each type of code. Highway includes this once for each
// instruction set, which the guard allows.
#if defined(CISTERN_WORKER_MODEL_QUANT_LEVELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_WORKER_MODEL_QUANT_LEVELS_INL_H_
#undef CISTERN_WORKER_MODEL_QUANT_LEVELS_INL_H_
#else
#define CISTERN_WORKER_MODEL_QUANT_LEVELS_INL_H_
#endif

#include <array>
#include <cstdint>

#include "common/quant_format.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::quantizer::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Vec = hn::Vec<Floats>;
using IntVec = hn::Vec<Ints>;

inline constexpr int kLanes = hn::MaxLanes(Floats());

// Adding this to a small number leaves the nearest integer in the sum's lowest bits.
inline constexpr float kRounder = 0x1.8p23F;

HWY_INLINE Vec Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vec Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vec v, float* to) { hn::StoreU(v, Floats(), to); }
HWY_INLINE Vec RoundToEven(Vec v) { return (v + Splat(kRounder)) - Splat(kRounder); }
HWY_INLINE Vec Clamp(Vec v, float least, float most) {
  return hn::Min(hn::Max(v, Splat(least)), Splat(most));
}

struct Rounded {
  Vec level;
  IntVec code;
};

// kGuesses are the places among the levels that are tried for a group's extreme number. Most are
// near the lowest level, which is further from zero than the highest.
template <CodeType kType>
struct IntegerLevels {
  static constexpr CodeType kCode = kType;
  static constexpr float kBias = CodeBias({.code = kType});
  static constexpr auto kGuesses = [] {
    if constexpr (kType == CodeType::kInt8) {
      return std::array{-kBias, 1 - kBias};
    } else {
      return std::array{-kBias,         0.35F - kBias, 0.7F - kBias, 1.1F - kBias,
                        -0.35F - kBias, 1.6F - kBias,  2.1F - kBias};
    }
  }();

  static HWY_INLINE Rounded Nearest(Vec x) {
    const Vec level = RoundToEven(Clamp(x, -kBias, kBias - 1));
    return {level, hn::ConvertTo(Ints(), level + Splat(kBias))};
  }
};

struct TableLevels {
  static constexpr CodeType kCode = CodeType::kTable4;
  static constexpr std::array<float, 6> kGuesses = {-127, -119, -135, -111, 109, 118};

  // A curve through the levels gives the code to within a half. Rounding it down names the lower of
  // two levels, one of which is the nearest.
  static HWY_INLINE Rounded Nearest(Vec number) {
    const Vec x = Clamp(number, kTable4Levels.front(), kTable4Levels.back());
    const Vec curve = Splat(7.4F) + (x * (Splat(0.0905F) - (hn::Abs(x) * Splat(0.000223F))));
    const IntVec bits = hn::BitCast(Ints(), Clamp(curve, 0, 14) + Splat(kRounder));
    const IntVec lower = bits & hn::Set(Ints(), 15);
    const IntVec upper = lower + hn::Set(Ints(), 1);
    const Vec below = LevelOf(lower);
    const Vec above = LevelOf(upper);
    const auto is_upper = x + x > below + above;
    return {hn::IfThenElse(is_upper, above, below),
            hn::IfThenElse(hn::RebindMask(Ints(), is_upper), upper, lower)};
  }

  static HWY_INLINE Vec LevelOf(IntVec code) {
    const auto table = hn::LoadDup128(hn::Repartition<int8_t, Ints>(), kTable4Levels.data());
    const IntVec in_top_byte = hn::TableLookupBytes(table, hn::ShiftLeft<24>(code));
    return hn::ConvertTo(Floats(), hn::ShiftRight<24>(in_top_byte));
  }
};

struct Fp8Levels {
  static constexpr float kLargest = 448;

  // Adding 2^20 times a number's leading power of two rounds it to four bits, ties to even. Those
  // are then the sum's lowest, and a carry out of them raises the exponent.
  static HWY_INLINE Rounded Nearest(Vec x) {
    constexpr int kLeastExponent = 127 - 6;
    const Vec magnitude = hn::Min(hn::Abs(x), Splat(kLargest));
    const IntVec exponent = hn::Max(hn::ShiftRight<23>(hn::BitCast(Ints(), magnitude)),
                                    hn::Set(Ints(), kLeastExponent));
    const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(exponent + hn::Set(Ints(), 20)));
    const Vec sum = magnitude + power;
    const IntVec code = hn::ShiftLeft<3>(exponent - hn::Set(Ints(), kLeastExponent)) +
                        (hn::BitCast(Ints(), sum) & hn::Set(Ints(), 31));
    const IntVec sign = hn::ShiftRight<24>(hn::BitCast(Ints(), x)) & hn::Set(Ints(), 0x80);
    return {hn::CopySignToAbs(sum - power, x), code | sign};
  }
};

}  // namespace cistern::quantizer::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
