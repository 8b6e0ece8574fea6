// No sum crosses a vector's lanes and no multiply is fused with an add, so every instruction set
// gives the same codes. Ranks on unlike CPUs then agree on the matrices that they both hold.
#include "worker/model/quantizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/check.h"
#include "common/quant_row.h"
#include "common/stored_number.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/model/quantizer.cc"
#include "hwy/foreach_target.h"
#include "worker/model/quant_levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::quantizer::HWY_NAMESPACE {
namespace {

constexpr int kPieceCols = 512;  // As many groups as the widest vector has lanes.
constexpr float kMaxStep = 127;
constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();

// The inner loop's fixed length, and its copy that nothing aliases, let the compiler vectorise it.
template <typename Stored>
void WidenRuns(std::span<const std::byte> numbers, std::span<float> out) {
  std::array<Stored, kQuantRun> run;
  for (size_t i = 0; i < out.size(); i += kQuantRun) {
    std::memcpy(run.data(), &numbers[i * sizeof(Stored)], sizeof(run));
    for (size_t j = 0; j < kQuantRun; ++j) out[i + j] = run[j].ToFloat();
  }
}

struct PlainRow {
  std::span<const std::byte> numbers;
  StorageFormat format;
  std::span<const float> col_factors;
};

// Some consecutive numbers of a row, followed by zeros.
struct Piece {
  HWY_INLINE Piece(const PlainRow& row, int first_col) {
    const StorageFormat from = row.format;
    const std::span<const std::byte> rest = row.numbers.subspan(BytesOf(from, first_col));
    cols = static_cast<int>(std::min<int64_t>(kPieceCols, std::ssize(rest) / BytesOf(from, 1)));
    stored::WithStoredType(from, [&]<typename Stored>(Stored) {
      WidenRuns<Stored>(rest, std::span(numbers).first(cols));
    });
    for (int i = 0; i < cols && !row.col_factors.empty(); i += kLanes) {
      Store(Load(&numbers[i]) * Load(&row.col_factors[first_col + i]), &numbers[i]);
    }
    std::fill(numbers.begin() + cols, numbers.end(), 0.0F);
  }

  int cols = 0;
  alignas(64) std::array<float, kPieceCols> numbers;
};

// The largest magnitude, as its bits, so that an infinity or a NaN is larger than any number.
float LargestOf(std::span<const float> numbers) {
  IntVec largest = hn::Zero(Ints());
  for (size_t i = 0; i < numbers.size(); i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(Ints(), hn::Abs(Load(&numbers[i]))));
  }
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(Ints(), largest)));
}

float RoundUpToBf16(float magnitude) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(magnitude) + 0xFFFFU) & 0xFFFF0000U);
}

HWY_INLINE Vec DivideOrZero(Vec dividend, Vec divisor) {
  return hn::IfThenZeroElse(divisor == Splat(0), dividend / divisor);
}

// A group in each lane. The search is for the scale with the least weighted squared error. A number
// weighs the group's mean square plus its own, because a matrix's rare large weights tend to meet
// its largest activations.
template <typename Levels>
class Groups {
 public:
  static constexpr int kSize = GroupSizeOf(Levels::kCode);

  HWY_INLINE void Read(const float* numbers) {
    alignas(64) std::array<std::array<float, kLanes>, kSize> columns;
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < kSize; ++i) columns[i][lane] = numbers[(lane * kSize) + i];
    }
    extreme_ = Splat(0);
    for (const auto& column : columns) {
      const Vec x = Load(column.data());
      extreme_ = hn::IfThenElse(hn::Abs(x) > hn::Abs(extreme_), x, extreme_);
    }
    Vec squares = Splat(0);
    for (int i = 0; i < kSize; ++i) {
      ratios_[i] = DivideOrZero(Load(columns[i].data()), extreme_);
      squares += ratios_[i] * ratios_[i];
    }
    const Vec mean_square = squares * Splat(1.0F / kSize);
    for (int i = 0; i < kSize; ++i) weights_[i] = mean_square + (ratios_[i] * ratios_[i]);
  }

  // Tries each of the levels' guesses for where the extreme number lies. A guess settles the codes,
  // and least squares then give their best scale.
  HWY_INLINE Vec BestScale() const {
    Vec best_gain = Splat(0);
    Vec best_scale = Splat(0);
    for (const float guess : Levels::kGuesses) {
      Vec products = Splat(0);
      Vec squares = Splat(0);
      for (int i = 0; i < kSize; ++i) {
        const Vec level = Levels::Nearest(ratios_[i] * Splat(guess)).level;
        const Vec weighted = weights_[i] * level;
        products += weighted * ratios_[i];
        squares += weighted * level;
      }
      const Vec scale = DivideOrZero(products, squares);
      const auto is_better = scale * products > best_gain;
      best_gain = hn::IfThenElse(is_better, scale * products, best_gain);
      best_scale = hn::IfThenElse(is_better, scale, best_scale);
    }
    return best_scale * extreme_;
  }

  // The better of the two whole steps beside `scale`.
  HWY_INLINE Vec BestStep(Vec scale, Vec span_scale) const {
    const Vec exact = DivideOrZero(scale, span_scale);
    const Vec below = Clamp(RoundToEven(exact - Splat(0.5F)), -kMaxStep, kMaxStep - 1);
    const Vec above = below + Splat(1);
    return hn::IfThenElse(ErrorWith(above * span_scale) < ErrorWith(below * span_scale), above,
                          hn::IfThenZeroElse(scale == Splat(0), below));
  }

 private:
  HWY_INLINE Vec ErrorWith(Vec scale) const {
    const Vec to_levels = DivideOrZero(extreme_, scale);
    const Vec to_ratios = DivideOrZero(scale, extreme_);
    Vec error = Splat(0);
    for (int i = 0; i < kSize; ++i) {
      const Vec miss = (Levels::Nearest(ratios_[i] * to_levels).level * to_ratios) - ratios_[i];
      error += weights_[i] * miss * miss;
    }
    return error;
  }

  Vec extreme_;        // The number of the largest magnitude.
  Vec ratios_[kSize];  // To that, so that no square overflows or vanishes.
  Vec weights_[kSize];
};

template <typename Levels>
void Encode(std::span<const float> numbers, float scale, uint8_t* codes) {
  const hn::Rebind<uint8_t, Floats> bytes;
  for (size_t i = 0; i < numbers.size(); i += kLanes) {
    const Vec x = std::isnan(scale) ? Splat(0) : DivideOrZero(Load(&numbers[i]), Splat(scale));
    hn::StoreU(hn::DemoteTo(bytes, Levels::Nearest(x).code), bytes, codes + i);
  }
}

// The largest group scale of a span is kMaxStep times the span's, or a little less.
template <typename Levels>
void QuantizePiece(Piece& piece, int span, std::span<float> scales, std::span<int8_t> steps,
                   uint8_t* codes) {
  constexpr int kSize = Groups<Levels>::kSize;
  constexpr int kNumGroups = kPieceCols / kSize;
  const int num_groups = piece.cols / kSize;
  const int num_spans = CeilDiv(piece.cols, span);
  for (int i = 0; i < num_spans; ++i) {
    const std::span<float> numbers = std::span(piece.numbers).subspan(i * span, span);
    scales[i] = std::isfinite(LargestOf(numbers)) ? 0 : kNotANumber;
    if (std::isnan(scales[i])) std::ranges::fill(numbers, 0.0F);
  }

  std::array<Groups<Levels>, kNumGroups / kLanes> groups;
  std::array<float, kNumGroups> group_scales{};
  for (int group = 0; group < num_groups; group += kLanes) {
    groups[group / kLanes].Read(&piece.numbers[group * kSize]);
    Store(groups[group / kLanes].BestScale(), &group_scales[group]);
  }

  std::array<float, kNumGroups> span_scales{};  // Repeated for each group.
  for (int i = 0, count = span / kSize; i < num_spans; ++i) {
    float largest = 0;
    for (const float scale : std::span(group_scales).subspan(i * count, count)) {
      largest = std::max(largest, std::abs(scale));
    }
    const float scale = RoundUpToBf16(largest / kMaxStep);
    std::fill_n(&span_scales[i * count], count, scale);
    if (!std::isnan(scales[i])) scales[i] = scale;
  }

  std::array<float, kNumGroups> best_steps{};
  for (int group = 0; group < num_groups; group += kLanes) {
    Store(groups[group / kLanes].BestStep(Load(&group_scales[group]), Load(&span_scales[group])),
          &best_steps[group]);
  }
  for (int group = 0; group < num_groups; ++group) {
    steps[group] = static_cast<int8_t>(best_steps[group]);
    Encode<Levels>(std::span(piece.numbers).subspan(group * kSize, kSize),
                   span_scales[group] * best_steps[group], &codes[group * kSize]);
  }
}

template <typename Levels>
void QuantizeWithSteps(const PlainRow& row, const QuantFormat& format,
                       const QuantRow<std::byte>& out) {
  CISTERN_CHECK(format.has_steps && format.offset == OffsetType::kNone &&
                format.scale_type == DType::kBf16 && kPieceCols % format.span == 0);
  for (int col = 0; col < std::ssize(out.codes); col += kPieceCols) {
    Piece piece(row, col);
    QuantizePiece<Levels>(piece, format.span, out.scales.subspan(col / format.span),
                          out.steps.subspan(col / Groups<Levels>::kSize), &out.codes[col]);
  }
}

// A float has no use for a search: the row's largest number becomes the largest level.
void QuantizeToFp8(const PlainRow& row, const QuantFormat& format, const QuantRow<std::byte>& out) {
  CISTERN_CHECK(out.scales.size() == 1 && format.scale_type == DType::kF32);
  float& scale = out.scales.front();
  scale = 0;
  for (int col = 0; col < std::ssize(out.codes) && !std::isnan(scale); col += kPieceCols) {
    const float largest = LargestOf(Piece(row, col).numbers);
    scale = std::isfinite(largest) ? std::max(scale, largest / Fp8Levels::kLargest) : kNotANumber;
  }
  for (int col = 0; col < std::ssize(out.codes); col += kPieceCols) {
    const Piece piece(row, col);
    Encode<Fp8Levels>(std::span(piece.numbers).first(piece.cols), scale, &out.codes[col]);
  }
}

void Quantize(std::span<const std::byte> numbers, StorageFormat from,
              std::span<const float> col_factors, const QuantFormat& format,
              const QuantRow<std::byte>& out) {
  const PlainRow row = {numbers, from, col_factors};
  switch (format.code) {
    case CodeType::kInt4:
      QuantizeWithSteps<IntegerLevels<CodeType::kInt4>>(row, format, out);
      break;
    case CodeType::kInt5:
      QuantizeWithSteps<IntegerLevels<CodeType::kInt5>>(row, format, out);
      break;
    case CodeType::kInt6:
      QuantizeWithSteps<IntegerLevels<CodeType::kInt6>>(row, format, out);
      break;
    case CodeType::kInt8:
      QuantizeWithSteps<IntegerLevels<CodeType::kInt8>>(row, format, out);
      break;
    case CodeType::kTable4:
      QuantizeWithSteps<TableLevels>(row, format, out);
      break;
    case CodeType::kFp8:
      QuantizeToFp8(row, format, out);
      break;
  }
}

}  // namespace
}  // namespace cistern::quantizer::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern {
namespace quantizer {
HWY_EXPORT(Quantize);
}  // namespace quantizer

void QuantizeRow(std::span<const std::byte> row, StorageFormat from, const QuantFormat& format,
                 std::span<std::byte> out, std::span<const float> col_factors) {
  using namespace quantizer;  // NOLINT(google-build-using-namespace): the macro names its members.
  const auto cols = static_cast<int>(std::ssize(row) / BytesOf(from, 1));
  HWY_DYNAMIC_DISPATCH(Quantize)(row, from, col_factors, format, QuantRow(out, format, cols));
}

}  // namespace cistern
#endif
