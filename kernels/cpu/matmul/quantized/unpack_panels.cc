// Turns a packed panel's scales, or its weights, back into floats.
#include <algorithm>
#include <type_traits>

#include "kernels/cpu/matmul/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/quantized/unpack_panels.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/matmul/quantized/quant_panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

template <typename Number>
HWY_INLINE Vec LoadAsFloats(const Number* from) {
  if constexpr (sizeof(Number) == 1) {
    const auto bytes = hn::LoadU(hn::Rebind<Number, Floats>(), from);
    return hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), bytes));
  } else if constexpr (std::is_same_v<Number, Bf16>) {
    const auto bits =
        hn::LoadU(hn::Rebind<uint16_t, Floats>(), reinterpret_cast<const uint16_t*>(from));
    return LowBf16(hn::BitCast(Floats(), hn::PromoteTo(Words(), bits)));
  } else {
    return Load(from);
  }
}

// Some consecutive groups of a panel.
struct GroupRange {
  int first = 0;
  int end = 0;
  int per_span = 0;
  ptrdiff_t ahead_bytes = 0;  // How far past each read to fetch.
};

// Each group gets its span's number, times its own factor if there are `factors`. Both of those
// and `to` are [spans or groups, kPanelWidth]; `factors` and `to` start at the range's first group.
template <typename Number, typename Factor>
void Spread(const Number* numbers, const Factor* factors, GroupRange range, float* to) {
  const auto fetch = [&range](const void* at) HWY_ATTR {
    PrefetchToL2(static_cast<const std::byte*>(at) + range.ahead_bytes);
  };
  numbers = RowOf(numbers, range.first / range.per_span, kPanelWidth);
  int left_in_span = range.per_span - (range.first % range.per_span);
  for (int left = range.end - range.first; left > 0; --left, to += kPanelWidth) {
    Vec low = LoadAsFloats(numbers);
    Vec high = LoadAsFloats(numbers + kLanes);
    if (factors != nullptr) {
      if constexpr (sizeof(Factor) == 1) fetch(factors);
      low *= LoadAsFloats(factors);
      high *= LoadAsFloats(factors + kLanes);
      factors += kPanelWidth;
    }
    Store(low, to);
    Store(high, to + kLanes);
    if (--left_in_span > 0) continue;
    fetch(numbers);
    numbers += kPanelWidth;
    left_in_span = range.per_span;
  }
}

void SpreadScales(const std::byte* numbers, const int8_t* steps, const QuantFormat& format,
                  const GroupRange& range, float* to) {
  steps = format.has_steps ? RowOf(steps, range.first, kPanelWidth) : nullptr;
  switch (format.scale_type) {
    case DType::kBf16:
      Spread(reinterpret_cast<const Bf16*>(numbers), steps, range, to);
      break;
    case DType::kF16:
      Spread(reinterpret_cast<const F16*>(numbers), steps, range, to);
      break;
    case DType::kF32:
      Spread(reinterpret_cast<const float*>(numbers), steps, range, to);
      break;
  }
}

// Byte `index` of each lane, as an E4M3 number. Packing has dealt with its NaNs.
HWY_INLINE Vec Fp8Levels(WordVec quad, int index) {
  const WordVec code = hn::ShiftLeftSame(quad, 24 - (8 * index));
  const WordVec fields = hn::ShiftRight<4>(code) & hn::Set(Words(), 0x7FU << 20U);
  const Vec normal = hn::BitCast(Floats(), fields + hn::Set(Words(), (127U - 7U) << 23U));
  // A subnormal number lacks the leading one, and is the only kind for which this is less.
  const Vec magnitude = hn::Min(normal, hn::MulAdd(normal, Splat(2), Splat(-0x1p-6F)));
  return hn::Or(magnitude, hn::BitCast(Floats(), code & hn::Set(Words(), 0x80000000U)));
}

template <CodeType kCode>
void WidenRun(const uint32_t* run, const QuantFormat& format, const float* scales,
              const float* offsets, float* to) {
  const bool has_offsets = format.offset != OffsetType::kNone;
  const Vec bias = Splat(static_cast<float>(kCode == CodeType::kTable4 ? 128 : CodeBias(format)));
  for (int quad = 0; quad < kRunQuads; ++quad) {
    CISTERN_UNROLL for (int half = 0; half < 2; ++half) {
      PrefetchToL2(RowOf(run, LowBitsOf(8, quad, half).vector, kLanes) + (kLookaheadBytes / 4));
      const int at = (quad * kQuadInputs / GroupSizeOf(kCode) * kPanelWidth) + (half * kLanes);
      WordVec codes = LoadQuad<BitsOf(kCode)>(run, quad, half);
      if constexpr (kCode == CodeType::kTable4) codes = LookUpLevels(codes, 128);
      const Vec scale = Load(scales + at);
      CISTERN_UNROLL for (int i = 0; i < kQuadInputs; ++i) {
        Vec value;
        if constexpr (kCode == CodeType::kFp8) {
          value = scale * Fp8Levels(codes, i);
        } else {
          const WordVec code = hn::ShiftRightSame(codes, 8 * i) & hn::Set(Words(), 0xFFU);
          value = scale * (hn::ConvertTo(Floats(), hn::BitCast(Ints(), code)) - bias);
          if (has_offsets) value = value - Load(offsets + at);
        }
        Store(value, RowOf(to, (quad * kQuadInputs) + i, kPanelWidth) + (ptrdiff_t{half} * kLanes));
      }
    }
  }
}

}  // namespace

void GroupScales::Decode(const QuantPanel& panel, int first_input, int depth) {
  const QuantFormat& format = panel.format;
  const auto groups_in = [code = format.code](int inputs) {
    return GroupSizeOf(code) == 16 ? inputs / 16 : inputs / 32;
  };
  const GroupRange range = {.first = groups_in(first_input),
                            .end = groups_in(first_input + depth),
                            .per_span = groups_in(format.span),
                            .ahead_bytes = std::max<ptrdiff_t>(panel.scales_stride, 4096)};
  SpreadScales(panel.scales, panel.steps, format, range, scales.data());
  switch (format.offset) {
    case OffsetType::kNone:
      break;
    case OffsetType::kMinimum:
      SpreadScales(panel.minimums, panel.minimum_steps, format, range, offsets.data());
      break;
    case OffsetType::kZeroPoint:
      Spread(panel.zero_points, scales.data(), range, offsets.data());
      break;
  }
}

void Widen(const QuantPanel& panel, int first_input, int depth, WidePanel& to) {
  GroupScales groups;
  groups.Decode(panel, first_input, depth);
  WithCodeType(panel.format.code, [&](auto code) HWY_ATTR {
    for (int input = 0; input < depth; input += kQuantRun) {
      const int at = input / GroupSizeOf(code) * kPanelWidth;
      WidenRun<code>(panel.RunAt(first_input + input), panel.format, &groups.scales[at],
                     &groups.offsets[at], RowOf(to.data(), input, kPanelWidth));
    }
  });
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
