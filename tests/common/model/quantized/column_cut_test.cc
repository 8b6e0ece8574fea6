#include "common/model/quantized/column_cut.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "common/quant_row.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using Traits = QuantizedTensor::Traits;

std::vector<std::byte> RandomRowOf(const Traits& tensor) {
  std::mt19937 random(tensor.cols);
  std::vector<std::byte> bytes(UnpackedRowBytes(tensor.format, tensor.cols));
  const QuantRow row{std::span(bytes), tensor.format, tensor.cols};
  const auto fill = [&]<typename T>(std::span<T> list, int low, int high) {
    for (T& number : list)
      number = static_cast<T>(std::uniform_int_distribution(low, high)(random));
  };
  const int largest = (1 << BitsOf(tensor.format.code)) - 1;
  fill(row.scales, 1, 1000);
  fill(row.minimums, 1, 1000);
  fill(row.codes, 0, largest);
  fill(row.zero_points, 0, largest);
  fill(row.steps, -60, 60);
  fill(row.minimum_steps, 0, 60);
  return bytes;
}

std::vector<float> StoredValues(const ColumnCut& cut, std::span<const std::byte> whole_row) {
  std::vector<std::byte> stored(UnpackedRowBytes(cut.stored_format(), cut.stored_cols()));
  cut.Apply(whole_row, stored);
  std::vector<float> values(cut.stored_cols());
  Dequantize(stored, cut.stored_format(), values);
  return values;
}

std::vector<int> ShuffledSpansOf(const Traits& tensor) {
  std::vector<int> spans(tensor.cols);
  for (int col = 0; col < tensor.cols; ++col) spans[col] = col / tensor.format.span;
  std::mt19937 random(tensor.format.span);
  std::ranges::shuffle(spans, random);
  return spans;
}

TEST(ColumnCutTest, EveryCutOfEveryFormatKeepsTheValues) {
  using enum CodeType;
  const std::vector<Traits> tensors = {
      {.format = {.code = kInt8}, .cols = 128},
      {.format = {.code = kInt8, .span = 224}, .cols = 224},
      {.format = {.code = kInt4, .span = 96}, .cols = 288},
      // The last span is short.
      {.format = {.code = kInt4, .span = 128, .offset = OffsetType::kZeroPoint}, .cols = 352},
      {.format = {.code = kInt5, .span = 256, .has_steps = true, .offset = OffsetType::kMinimum},
       .cols = 512},
      {.format = {.code = kInt6, .span = 256, .has_steps = true}, .cols = 512},
      {.format = {.code = kTable4, .span = 256, .has_steps = true}, .cols = 256}};
  for (const Traits& tensor : tensors) {
    const std::vector<std::byte> row = RandomRowOf(tensor);
    std::vector<float> whole(tensor.cols);
    Dequantize(row, tensor.format, whole);
    for (int first = 0; first < tensor.cols; first += kQuantRun) {
      for (int end = first + kQuantRun; end <= tensor.cols; end += kQuantRun) {
        const ColumnCut cut(tensor, first, end - first);
        ASSERT_EQ(cut.stored_format().span % kQuantRun, 0);
        ASSERT_EQ(StoredValues(cut, row), std::vector(whole.begin() + first, whole.begin() + end))
            << "columns " << first << " to " << end << " of " << tensor.cols;
      }
    }
  }
}

TEST(ColumnCutTest, SpansShrinkOnlyIfTheCutStartsInsideOne) {
  const Traits grouped = {.format = {.span = 128}, .cols = 512};
  EXPECT_FALSE(ColumnCut(grouped, 0, 512).changes_rows());
  EXPECT_EQ(ColumnCut(grouped, 0, 160).stored_format().span, 128);
  EXPECT_EQ(ColumnCut(grouped, 256, 256).stored_format().span, 128);
  EXPECT_EQ(ColumnCut(grouped, 192, 320).stored_format().span, 64);
  EXPECT_EQ(ColumnCut({.format = {.span = 512}, .cols = 512}, 160, 352).stored_format().span, 352);
}

// Each of the rank's inputs meets its own weight once, and the other stored columns meet none.
void ExpectGathered(const Traits& tensor, const std::vector<int>& spans, int first, int cols) {
  const std::vector<std::byte> bytes = RandomRowOf(tensor);
  const QuantRow row{std::span(bytes), tensor.format, tensor.cols};
  ColumnCut cut(tensor, first, cols);
  ASSERT_THAT(cut.Gather(spans), IsOk());
  ASSERT_EQ(std::ssize(cut.input_order()), cut.stored_cols());
  EXPECT_LE(cut.stored_cols(), tensor.cols);
  const std::vector<float> values = StoredValues(cut, bytes);
  std::vector<int> uses(cols);
  for (int place = 0; place < cut.stored_cols(); ++place) {
    const int input = cut.input_order()[place];
    if (input == -1) continue;
    ++uses.at(input);
    const int span = spans[first + input];
    ASSERT_EQ(values[place], row.scales[span] * static_cast<float>(row.codes[first + input] -
                                                                   row.zero_points[span]));
  }
  EXPECT_THAT(uses, ::testing::Each(1));
}

TEST(ColumnCutTest, ScatteredSpansAreGatheredOnAnyNumberOfRanks) {
  for (const int span : {32, 96, 128, 256}) {
    const Traits tensor = {
        .format = {.code = CodeType::kInt4, .span = span, .offset = OffsetType::kZeroPoint},
        .cols = 576,
        .has_scattered_spans = true};
    std::vector<int> reversed = ShuffledSpansOf(tensor);
    std::ranges::sort(reversed, std::greater());  // Then a rank has nothing of some spans.
    for (const int num_ranks : {1, 2, 3}) {
      const int cols = tensor.cols / num_ranks;
      for (int rank = 0; rank < num_ranks; ++rank) {
        SCOPED_TRACE(::testing::Message() << span << ", rank " << rank << " of " << num_ranks);
        ExpectGathered(tensor, ShuffledSpansOf(tensor), rank * cols, cols);
        ExpectGathered(tensor, reversed, rank * cols, cols);
      }
    }
    EXPECT_EQ(ColumnCut(tensor, 0, tensor.cols).stored_format(), tensor.format);
  }
}

TEST(ColumnCutTest, OrderThatNeedsTheMostPaddingFits) {
  // The rank has 33 columns of each of its 32 spans.
  const Traits tensor = {
      .format = {.code = CodeType::kInt4, .span = 128, .offset = OffsetType::kZeroPoint},
      .cols = 32 * 128,
      .has_scattered_spans = true};
  std::vector<int> spans(tensor.cols);
  for (int col = 0; col < tensor.cols; ++col) spans[col] = col % 32;
  ExpectGathered(tensor, spans, 0, 32 * 33);
  EXPECT_EQ(ColumnCut(tensor, 0, 32 * 33).stored_cols(), 32 * 64);
}

TEST(ColumnCutTest, BadOrderIsRefusedEvenInAnotherRanksColumns) {
  const Traits tensor = {.format = {.span = 64}, .cols = 160, .has_scattered_spans = true};
  const auto gather_with = [&](int last_span) {
    std::vector<int> spans = ShuffledSpansOf(tensor);
    std::ranges::sort(spans, std::greater());
    spans.back() = last_span;
    return ColumnCut(tensor, 0, 64).Gather(spans);
  };
  EXPECT_THAT(gather_with(0), IsOk());
  EXPECT_THAT(gather_with(-1), FailsWith("column 159 is in group -1, but there are 3 groups"));
  EXPECT_THAT(gather_with(3), FailsWith("column 159 is in group 3"));
  EXPECT_THAT(gather_with(1), FailsWith("group 1 has more columns"));
  EXPECT_THAT(gather_with(2), FailsWith("group 2 has more columns"));
}

}  // namespace
}  // namespace cistern
