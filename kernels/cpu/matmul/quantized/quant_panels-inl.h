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

// The most inputs whose scales are decoded at once.
inline constexpr int kSlabInputs = 1024;

// A panel's scales in the one form that kernels use: a weight is its group's scale times its level,
// minus its group's offset. Both are [groups, kPanelWidth].
struct GroupScales {
  // Takes the groups of inputs [first_input, first_input + depth), and fetches later ones into
  // cache.
  void Decode(const QuantPanel& panel, int first_input, int depth);

  static constexpr size_t kCount = size_t{kSlabInputs} / GroupSizeOf(CodeType::kInt6) * kPanelWidth;
  alignas(64) std::array<float, kCount> scales;
  alignas(64) std::array<float, kCount> offsets;  // Unset if the format has none.
};

// The most inputs that are widened to f32 at once.
inline constexpr int kWideInputs = 128;
using WidePanel = std::array<float, size_t{kWideInputs} * kPanelWidth>;

// The weights for up to kWideInputs inputs, as a panel of floats.
void Widen(const QuantPanel& panel, int first_input, int depth, WidePanel& to);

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
