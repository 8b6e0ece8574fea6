#include "worker/model/quantizer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "common/quant_row.h"
#include "hwy/targets.h"
#include "worker/model/convert.h"

namespace cistern {
namespace {

constexpr int kSpanCols = 256;

// Two whole pieces of work, a whole span and a short one.
constexpr int kRowCols = 1024 + kSpanCols + 96;

QuantFormat FormatOfCode(CodeType code, int cols) {
  if (code == CodeType::kFp8) return {.code = code, .span = cols, .scale_type = DType::kF32};
  return {.code = code, .span = kSpanCols, .scale_type = DType::kBf16, .has_steps = true};
}

struct QuantizedRow {
  QuantizedRow(std::span<const std::byte> row, StorageFormat from, CodeType code)
      : values(row.size() / BytesOf(from, 1)),
        format(FormatOfCode(code, cols())),
        bytes(UnpackedRowBytes(format, cols())) {
    QuantizeRow(row, from, format, bytes);
    Dequantize(bytes, format, values);
  }
  QuantizedRow(const std::vector<float>& row, CodeType code)
      : QuantizedRow(std::as_bytes(std::span(row)), StorageFormat::kF32, code) {}

  int cols() const { return static_cast<int>(values.size()); }
  QuantRow<const std::byte> view() const { return {bytes, format, cols()}; }

  std::vector<float> values;
  QuantFormat format;
  std::vector<std::byte> bytes;
};

std::vector<float> NormalRow(int cols) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the tests must repeat.
  std::normal_distribution<float> normal;
  std::vector<float> row(cols);
  for (float& number : row) number = normal(random);
  return row;
}

std::vector<float> AllLevels(CodeType code) {
  if (code == CodeType::kTable4) return {kTable4Levels.begin(), kTable4Levels.end()};
  std::vector<float> levels;
  const int count = 1 << BitsOf(code);
  for (int i = 0; i < count; ++i) {
    const int level = i - (count / 2);
    levels.push_back(code == CodeType::kFp8 ? Fp8Value(i) : static_cast<float>(level));
  }
  std::erase_if(levels, [](float level) { return std::isnan(level); });
  return levels;
}

double DistanceToNearest(double number, double scale, const std::vector<float>& levels) {
  double least = std::numeric_limits<double>::infinity();
  for (const float level : levels) least = std::min(least, std::abs((scale * level) - number));
  return least;
}

class QuantizerTest : public testing::TestWithParam<CodeType> {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(, QuantizerTest,
                         testing::Values(CodeType::kInt4, CodeType::kInt5, CodeType::kInt6,
                                         CodeType::kInt8, CodeType::kTable4, CodeType::kFp8),
                         [](const auto& each) { return std::to_string(each.index); });

TEST_P(QuantizerTest, EachCodeIsTheNearestForItsScale) {
  std::vector<float> row = NormalRow(8 * kRowCols);
  for (float& number : row) number *= number * number;  // Over many powers of two.
  const QuantizedRow quantized(row, GetParam());
  const QuantRow view = quantized.view();
  const std::vector<float> levels = AllLevels(GetParam());
  for (int col = 0; col < quantized.cols(); ++col) {
    const double step = view.steps.empty() ? 1 : view.steps[col / GroupSizeOf(GetParam())];
    const double scale = view.scales[col / quantized.format.span] * step;
    ASSERT_NEAR(std::abs(quantized.values[col] - row[col]),
                DistanceToNearest(row[col], scale, levels), 1e-4 * std::abs(scale))
        << "column " << col;
  }
  if (GetParam() == CodeType::kFp8) return;
  for (const float scale : view.scales) EXPECT_EQ(std::bit_cast<uint32_t>(scale) & 0xFFFFU, 0);
}

TEST_P(QuantizerTest, SameCodesOnEveryInstructionSet) {
  const std::vector<float> row = NormalRow(4 * kRowCols);
  const QuantizedRow expected(row, GetParam());
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(QuantizedRow(row, GetParam()).bytes, expected.bytes) << hwy::TargetName(target);
  }
}

TEST_P(QuantizerTest, SameCodesFromEveryStoredType) {
  std::vector<float> row = NormalRow(kRowCols);
  for (float& number : row) number = std::round(number * 32) / 32;  // Exact in all three.
  const QuantizedRow expected(row, GetParam());
  for (const StorageFormat format : {StorageFormat::kBf16, StorageFormat::kF16}) {
    std::vector<float> buffer = row;
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(buffer));
    ConvertInPlace(StorageFormat::kF32, format, bytes);
    EXPECT_EQ(QuantizedRow(bytes.first(bytes.size() / 2), format, GetParam()).bytes,
              expected.bytes);
  }
}

TEST_P(QuantizerTest, HugeAndTinyRowsLoseNothingMore) {
  const std::vector<float> row = NormalRow(kRowCols);
  const QuantizedRow expected(row, GetParam());
  for (const float factor : {0x1p-90F, 0x1p120F}) {
    std::vector<float> scaled = row;
    for (float& number : scaled) number *= factor;
    std::vector<float> values = QuantizedRow(scaled, GetParam()).values;
    for (float& value : values) value /= factor;
    EXPECT_EQ(values, expected.values);
  }
}

TEST_P(QuantizerTest, ZerosStayZerosAndDenormalsStayTiny) {
  EXPECT_EQ(QuantizedRow(std::vector<float>(64), GetParam()).values, std::vector<float>(64));

  std::vector<float> row = NormalRow(kRowCols);
  std::fill_n(row.begin(), kQuantRun, 0.0F);
  for (int col = kSpanCols; col < 2 * kSpanCols; ++col) row[col] *= 0x1p-135F;
  const QuantizedRow quantized(row, GetParam());
  for (int col = 0; col < kQuantRun; ++col) EXPECT_EQ(quantized.values[col], 0);
  for (int col = kSpanCols; col < 2 * kSpanCols; ++col) {
    EXPECT_LT(std::abs(quantized.values[col]), 0x1p-126F);
  }
}

TEST_P(QuantizerTest, NumberThatIsNotFiniteMakesItsSpanNaN) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
    for (const int bad_col : {0, 300, kRowCols - 1}) {
      std::vector<float> row = NormalRow(kRowCols);
      row[bad_col] = bad;
      const QuantizedRow quantized(row, GetParam());
      const int span = quantized.format.span;
      for (int col = 0; col < kRowCols; ++col) {
        ASSERT_EQ(std::isnan(quantized.values[col]), col / span == bad_col / span) << col;
      }
    }
  }
}

TEST_P(QuantizerTest, OutlierIsKeptToWithinAHundredth) {
  for (const float outlier : {-60.0F, 37.0F}) {
    std::vector<float> row = NormalRow(kRowCols);
    row[700] = outlier;
    EXPECT_NEAR(QuantizedRow(row, GetParam()).values[700], outlier, std::abs(outlier) / 100);
  }
}

// The plain method gives each group an exact scale that puts its extreme number on the lowest
// level.
TEST(QuantizerSearchTest, BeatsPlainRoundingAlthoughItsScalesHaveFewerBits) {
  const std::vector<float> row = NormalRow(8 * kRowCols);
  for (const CodeType code :
       {CodeType::kInt4, CodeType::kInt5, CodeType::kInt6, CodeType::kTable4}) {
    const QuantizedRow quantized(row, code);
    const std::vector<float> levels = AllLevels(code);
    const int size = GroupSizeOf(code);
    double plain_error = 0;
    double error = 0;
    for (int col = 0; col < quantized.cols(); ++col) {
      const float extreme = std::ranges::max(std::span(row).subspan(col - (col % size), size), {},
                                             [](float number) { return std::abs(number); });
      plain_error += std::pow(DistanceToNearest(row[col], extreme / levels.front(), levels), 2);
      error += std::pow(quantized.values[col] - row[col], 2);
    }
    EXPECT_LT(error, 0.95 * plain_error) << BitsOf(code) << " bits";
  }
}

// Rounding to a grid adds a twelfth of its spacing squared. The mean square of the largest of 32
// normal numbers is 5.72, and the grid has 127 or 128 steps up to that number.
TEST(QuantizerSearchTest, Int8HasTheErrorOfAnEvenGrid) {
  const std::vector<float> row = NormalRow(32 * kRowCols);
  const QuantizedRow quantized(row, CodeType::kInt8);
  double error = 0;
  for (size_t i = 0; i < row.size(); ++i) error += std::pow(quantized.values[i] - row[i], 2);
  EXPECT_NEAR(error / static_cast<double>(row.size()) / (5.72 / (12 * 127 * 127)), 1, 0.15);
}

TEST(QuantizerFp8Test, KeepsEveryLevelAndRoundsTiesToEven) {
  std::vector<float> row = AllLevels(CodeType::kFp8);
  std::vector<float> expected = row;
  for (int code = 0; code < 0x7E; ++code) {
    row.push_back((Fp8Value(code) + Fp8Value(code + 1)) / 2);
    expected.push_back(Fp8Value(code + (code % 2)));
  }
  row.resize(RoundUp<size_t>(row.size(), kQuantRun));
  expected.resize(row.size());
  EXPECT_EQ(QuantizedRow(row, CodeType::kFp8).values, expected);
}

}  // namespace
}  // namespace cistern
