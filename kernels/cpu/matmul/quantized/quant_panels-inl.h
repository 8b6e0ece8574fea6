// How a quantised matrix lies in memory, which every kernel for it shares.
//
// As with plain numbers, it is packed in panels of two vectors' worth of outputs. A lane holds a
// quad: one output's codes for four consecutive inputs, which a dot-product instruction takes at
// once. All panels' codes come first, and then all panels' scales.
#if defined(CISTERN_KERNELS_CPU_QUANT_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_QUANT_PANELS_INL_H_
#undef CISTERN_KERNELS_CPU_QUANT_PANELS_INL_H_
#else
#define CISTERN_KERNELS_CPU_QUANT_PANELS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "common/quant_row.h"
#include "kernels/cpu/matmul/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

using WordVec = hn::Vec<Words>;
using Ints = hn::RebindToSigned<Floats>;

inline constexpr int kQuadInputs = 4;
inline constexpr int kRunQuads = kQuantRun / kQuadInputs;
inline constexpr uint32_t kEachByte = 0x01010101;

// The words of one panel's codes for a run of inputs.
constexpr int RunWords(int bits) { return bits * kPanelWidth; }

// Where some bits of each of a quad's four codes are. A run is a list of vectors, and these bits
// start at bit `shift` of each byte in one of them.
struct BitField {
  ptrdiff_t vector = 0;
  int shift = 0;
};

// Codes of under 8 bits have their low four bits in one vector for both halves of the panel. The
// rest of the bits fill the run's last vectors.
constexpr BitField LowBitsOf(int bits, int quad, int half) {
  return bits == 8 ? BitField{(2 * quad) + half, 0} : BitField{quad, 4 * half};
}
constexpr BitField HighBitsOf(int bits, int quad, int half) {
  const int bit = ((2 * quad) + half) * (bits - 4);
  return {kRunQuads + (bit / 8), bit % 8};
}

// Calls `body` with the code type as a constant.
template <typename Body>
HWY_INLINE decltype(auto) WithCodeType(CodeType code, const Body& body) {
  using enum CodeType;
  switch (code) {
    case kInt4:
      return body(std::integral_constant<CodeType, kInt4>());
    case kInt5:
      return body(std::integral_constant<CodeType, kInt5>());
    case kInt6:
      return body(std::integral_constant<CodeType, kInt6>());
    case kInt8:
      return body(std::integral_constant<CodeType, kInt8>());
    case kTable4:
      return body(std::integral_constant<CodeType, kTable4>());
    case kFp8:
      return body(std::integral_constant<CodeType, kFp8>());
  }
  std::abort();
}

// The parts of the panel that holds one output. Each plane after the codes is
// [spans or groups, kPanelWidth].
struct QuantPanel {
  QuantPanel(const Matrix& matrix, int output) : format(matrix.quant) {
    const int64_t code_bytes = int64_t{matrix.cols} * BitsOf(format.code) / 8;
    const int64_t other_bytes = PackedRowBytes(format, matrix.cols) - code_bytes;
    const int first = output - (output % kPanelWidth);
    const QuantCounts counts = CountsOf(format, matrix.cols);
    codes = reinterpret_cast<uint32_t*>(RowOf(matrix.data, first, code_bytes));
    scales = RowOf(RowOf(matrix.data, RoundUp(matrix.rows, kMatrixRowAlignment), code_bytes), first,
                   other_bytes);
    minimums = RowOf(scales, counts.scales, scale_row_bytes());
    zero_points = reinterpret_cast<uint8_t*>(RowOf(minimums, counts.minimums, scale_row_bytes()));
    steps = reinterpret_cast<int8_t*>(RowOf(zero_points, counts.zero_points, kPanelWidth));
    minimum_steps = RowOf(steps, counts.steps, kPanelWidth);
    scales_stride = other_bytes * kPanelWidth;
  }

  ptrdiff_t scale_row_bytes() const { return ptrdiff_t{kPanelWidth} * BytesOf(format.scale_type); }

  uint32_t* RunAt(int input) const {
    return RowOf(codes, input / kQuantRun, RunWords(BitsOf(format.code)));
  }

  QuantFormat format;
  uint32_t* codes;
  std::byte* scales;
  std::byte* minimums;
  uint8_t* zero_points;
  int8_t* steps;
  int8_t* minimum_steps;
  ptrdiff_t scales_stride;  // In bytes, to the same place in the next panel's planes.
};

// Each lane's quad, with a code in each byte.
template <int kBits>
HWY_INLINE WordVec LoadQuad(const uint32_t* run, int quad, int half) {
  // Moves a field of `width` bits to bit `to` of each byte.
  const auto take = [run](BitField field, int width, int to) HWY_ATTR {
    const WordVec words = hn::LoadU(Words(), run + (field.vector * kLanes));
    if (width == 8) return words;
    const WordVec moved = field.shift == to  ? words
                          : field.shift > to ? hn::ShiftRightSame(words, field.shift - to)
                                             : hn::ShiftLeftSame(words, to - field.shift);
    return moved & hn::Set(Words(), (((1U << width) - 1) << to) * kEachByte);
  };
  const WordVec low = take(LowBitsOf(kBits, quad, half), kBits == 8 ? 8 : 4, 0);
  if constexpr (kBits == 4 || kBits == 8) return low;
  return low | take(HighBitsOf(kBits, quad, half), kBits - 4, 4);
}

// Turns each byte from a kTable4 code into its level plus `bias`.
HWY_INLINE WordVec LookUpLevels(WordVec codes, uint8_t bias) {
  const hn::Repartition<uint8_t, Words> bytes;
  const auto levels = hn::LoadDup128(bytes, reinterpret_cast<const uint8_t*>(kTable4Levels.data()));
  return hn::BitCast(
      Words(), hn::TableLookupBytes(levels + hn::Set(bytes, bias), hn::BitCast(bytes, codes)));
}

template <typename Byte>
  requires(sizeof(Byte) == 1)
HWY_INLINE Vec LoadIntegers(const Byte* from) {
  return hn::ConvertTo(Floats(),
                       hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<Byte, Floats>(), from)));
}

// One half of a row of scales or minimums.
HWY_INLINE Vec LoadScales(const std::byte* row, DType type, ptrdiff_t half) {
  switch (type) {
    case DType::kF16:
      return Load(reinterpret_cast<const F16*>(row) + (half * kLanes));
    case DType::kBf16: {
      const auto* bits = reinterpret_cast<const uint16_t*>(row) + (half * kLanes);
      const WordVec words = hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<uint16_t, Floats>(), bits));
      return LowBf16(hn::BitCast(Floats(), words));
    }
    case DType::kF32:
      return Load(reinterpret_cast<const float*>(row) + (half * kLanes));
  }
  std::abort();
}

// The most inputs whose scales are decoded at once.
inline constexpr int kSlabInputs = 1024;

// A panel's scales in the one form that kernels use: a weight is its group's scale times its level,
// plus its group's offset. Both are [groups, kPanelWidth].
struct GroupScales {
  // Takes the groups of inputs [first_input, first_input + depth), and fetches the next panel's.
  void Decode(const QuantPanel& panel, int first_input, int depth);

  static constexpr size_t kCount = size_t{kSlabInputs} / GroupSizeOf(CodeType::kInt6) * kPanelWidth;
  alignas(64) std::array<float, kCount> scales;
  alignas(64) std::array<float, kCount> offsets;  // Unset if the format has none.
};

inline void GroupScales::Decode(const QuantPanel& panel, int first_input, int depth) {
  const QuantPanel from = panel;  // A copy, which the stores below cannot change.
  const QuantFormat& format = from.format;
  const int group_size = GroupSizeOf(format.code);
  const auto row_of = [&from](const auto* plane, ptrdiff_t row, ptrdiff_t bytes) HWY_ATTR {
    PrefetchToL2(RowOf(plane, row, bytes) + from.scales_stride);
    return RowOf(plane, row, bytes);
  };
  int span = first_input / format.span;
  int left_in_span = format.span - (first_input % format.span);
  int group = first_input / group_size;
  for (ptrdiff_t to = 0; depth > 0; depth -= group_size, ++group) {
    CISTERN_UNROLL for (ptrdiff_t half = 0; half < 2; ++half, to += kLanes) {
      const auto load = [&](const std::byte* numbers, const int8_t* steps) HWY_ATTR {
        const Vec number =
            LoadScales(row_of(numbers, span, from.scale_row_bytes()), format.scale_type, half);
        if (!format.has_steps) return number;
        return number * LoadIntegers(row_of(steps, group, kPanelWidth) + (half * kLanes));
      };
      const Vec scale = load(from.scales, from.steps);
      Store(scale, &scales[to]);
      if (format.offset == OffsetType::kMinimum) {
        Store(hn::Neg(load(from.minimums, from.minimum_steps)), &offsets[to]);
      } else if (format.offset == OffsetType::kZeroPoint) {
        const Vec zero =
            LoadIntegers(row_of(from.zero_points, span, kPanelWidth) + (half * kLanes));
        Store(hn::Neg(scale * zero), &offsets[to]);
      }
    }
    left_in_span -= group_size;
    if (left_in_span == 0) {
      ++span;
      left_in_span = format.span;
    }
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

// The most inputs that are widened to f32 at once.
inline constexpr int kWideInputs = 128;
using WidePanel = std::array<float, size_t{kWideInputs} * kPanelWidth>;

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
          if (has_offsets) value += Load(offsets + at);
        }
        Store(value, RowOf(to, (quad * kQuadInputs) + i, kPanelWidth) + (ptrdiff_t{half} * kLanes));
      }
    }
  }
}

// The weights for up to kWideInputs inputs, as a panel of floats.
inline void Widen(const QuantPanel& panel, int first_input, int depth, WidePanel& to) {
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

// Packs quantised matrices and reads their rows. Subclasses multiply.
class QuantizedKernel : public MatrixKernel {
 public:
  void PackRows(const std::byte* from, int first_row, int num_rows,
                const Matrix& matrix) const final;
  void AddRow(const Matrix& matrix, int row, float scale, float* sums) const final;

 protected:
  ~QuantizedKernel() = default;
};

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
