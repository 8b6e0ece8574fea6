// The ops that take a quantised matrix.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "tests/kernels/quantized_fixture.h"

namespace cistern {
namespace {

using QuantizedOpsTest = QuantizedFixture;
CISTERN_TEST_EVERY_BACKEND(QuantizedOpsTest);

TEST_P(QuantizedOpsTest, EmbeddingGivesTheExactValues) {
  for (const auto& [name, format] : TestQuantFormats()) {
    SCOPED_TRACE(name);
    const HostQuantMatrix table(Width(70), 352, format, random());
    const Matrix matrix = PackQuantized(table);
    const std::vector<TokenId> tokens = {0, 69, 31, 32, 17, 5, 58};
    const Tensor out = NewTensor(static_cast<int>(tokens.size()), matrix.cols, DType::kF32);
    Run({.tokens = tokens},
        [&](const StepViews& step) { backend().Embed(matrix, step.tokens, 1, out); });
    std::vector<float> expected;
    for (const TokenId token : tokens)
      std::ranges::copy(table.values.Row(token), std::back_inserter(expected));
    EXPECT_EQ(Download(out).values, expected);
  }
}

TEST_P(QuantizedOpsTest, MatMulMatchesTheReferenceOnRaggedShapes) {
  struct Shape {
    int rows, outputs, inputs;
  };
  for (const auto& [name, format] : TestQuantFormats()) {
    for (const auto [rows, outputs, inputs] :
         {Shape{1, 1, 32}, Shape{1, 70, 1312}, Shape{2, 33, 64}, Shape{3, 64, 96},
          Shape{4, 17, 288}, Shape{11, 47, 160}, Shape{19, 35, Affordable(2080, 96)},
          Shape{Affordable(350, 70), 9, 64}}) {
      SCOPED_TRACE(testing::Message()
                   << name << ": " << rows << " x " << outputs << " x " << inputs);
      const HostTensor x = ExactInputs(rows, inputs);
      const HostQuantMatrix weight(Width(outputs), inputs, format, random());
      const std::vector<float> bias = RandomFloats(rows % 2 == 0 ? 0 : weight.values.rows);
      EXPECT_TRUE(Near(Multiply(x, PackQuantized(weight), bias), Product(x, weight.values, bias),
                       kTolerance));
    }
  }
}

// Sums of products in 16 bits are at their limit here.
TEST_P(QuantizedOpsTest, LargestCodesAndActivationsDoNotOverflow) {
  for (const CodeType code : {CodeType::kInt4, CodeType::kInt5, CodeType::kInt6, CodeType::kInt8}) {
    const int largest = (1 << BitsOf(code)) - 1;
    HostQuantMatrix weight(8, 64, {.code = code}, random());
    for (int i = 0; i < 8; ++i) {
      const QuantRow row(std::span(weight.unpacked), weight.format, 64, i);
      std::ranges::fill(row.scales, 1);
      std::ranges::fill(row.codes, i % 2 * largest);
      std::ranges::fill(weight.values.Row(i), (i % 2 * largest) - ((largest + 1) / 2));
    }
    std::vector<float> values(64, 1);
    values.resize(128, -1);
    const HostTensor x = HostTensor::Of(2, values, operand_dtype());
    EXPECT_TRUE(Near(Multiply(x, PackQuantized(weight)), Product(x, weight.values), kTolerance));
  }
}

// One input for each output, so that an output shows how that input was rounded.
TEST_P(QuantizedOpsTest, ActivationsAreRoundedToTheNearestStepOfTheirOwnGroup) {
  constexpr int kCols = 96;
  HostQuantMatrix identity(kCols, kCols, {.code = CodeType::kInt8}, random());
  for (int i = 0; i < kCols; ++i) {
    const QuantRow row(std::span(identity.unpacked), identity.format, kCols, i);
    std::ranges::fill(row.scales, 1);
    std::ranges::fill(row.codes, 128);
    ++row.codes[i];
  }
  HostTensor x = RandomTensor(5, kCols);
  x.Row(1)[40] = 1024;
  std::fill_n(x.Row(2).begin(), kQuantRun, 0);
  std::vector<Expected> expected;
  for (size_t i = 0; i < x.values.size(); ++i) {
    const auto [least, most] =
        std::ranges::minmax(std::span(&x.values[i - (i % kQuantRun)], kQuantRun));
    expected.push_back({x.values[i], rounds_to_int8() ? std::max(-least, most) / 254 : 0});
  }
  EXPECT_TRUE(Near(Multiply(x, PackQuantized(identity)), expected, 1e-6));
}

TEST_P(QuantizedOpsTest, RowHasTheSameBitsAloneAndInAnyBatch) {
  for (const auto& [name, format] : TestQuantFormats()) {
    SCOPED_TRACE(name);
    const HostTensor x = RandomTensor(Affordable(41, 19), Affordable(1056, 288));
    const Matrix matrix = PackQuantized({Width(40), x.cols, format, random()});
    UseThreads(2);
    const HostTensor together = Multiply(x, matrix);
    UseThreads(3);
    for (const int count : {1, 2, 5, 17}) {
      EXPECT_TRUE(
          SameBits(Multiply(x.Rows(count % 3, count), matrix), together.Rows(count % 3, count)));
    }
  }
}

TEST_P(QuantizedOpsTest, ColumnsInAnotherOrderMeetTheirInputs) {
  constexpr int kRows = 7;
  const int cols = Affordable(2176, 256);
  for (const CodeType code : {CodeType::kInt4, CodeType::kInt8}) {
    const HostQuantMatrix weight(40, cols, {.code = code, .offset = OffsetType::kZeroPoint},
                                 random());
    HostTensor stored = ExactInputs(kRows, cols);
    std::vector<int> order(cols - kQuantRun);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random());
    order.insert(order.begin() + kQuantRun, kQuantRun, -1);
    HostTensor x = RandomTensor(kRows, cols - kQuantRun);
    for (int row = 0; row < kRows; ++row) {
      for (int col = 0; col < cols; ++col) {
        if (order[col] < 0) {
          stored.Row(row)[col] = 0;
        } else {
          x.Row(row)[order[col]] = stored.Row(row)[col];
        }
      }
    }
    Matrix matrix = PackQuantized(weight);
    matrix.input_order = UploadList(order).data();
    EXPECT_TRUE(Near(Multiply(x, matrix), Product(stored, weight.values), kTolerance));
  }
}

TEST_P(QuantizedOpsTest, BandsFillTheirOwnColumnsOfOneOutput) {
  constexpr int kCols = 64;
  const HostQuantMatrix first(40, kCols, {.code = CodeType::kInt4}, random());
  const HostTensor second = RandomTensor(16, kCols, 1, GetParam().weight_dtypes.front());
  const HostQuantMatrix third(24, kCols, {.code = CodeType::kInt6}, random());
  std::vector<Matrix> bands = {PackQuantized(first), Pack(second), PackQuantized(third)};
  bands[1].first_output = 40;
  bands[2].first_output = 56;
  HostTensor all = first.values;
  all.Append(second);
  all.Append(third.values);
  const std::vector<float> bias = RandomFloats(all.rows);
  const std::span<const float> biases = UploadList(bias);
  for (const int rows : {1, 21}) {
    const HostTensor x = ExactInputs(rows, kCols);
    const Tensor input = Upload(x);
    const Tensor out = NewTensor(rows, all.rows);
    Run([&] {
      for (const int band : {1, 2, 0}) backend().MatMul(input, bands[band], biases, out);
    });
    EXPECT_TRUE(Near(Download(out), Product(x, all, bias), kTolerance));
  }
}

TEST_P(QuantizedOpsTest, NumberThatIsNotFiniteSpoilsOnlyWhatItTouches) {
  for (const auto& [name, format] : TestQuantFormats()) {
    SCOPED_TRACE(name);
    HostQuantMatrix weight(8, 64, format, random());
    const QuantRow spoilt(std::span(weight.unpacked), weight.format, 64, 5);
    if (format.code == CodeType::kFp8) {
      spoilt.codes[33] = 0xFF;
    } else {
      spoilt.scales.back() = NAN;
    }
    HostTensor x = RandomTensor(4, 64);
    x.Row(1)[3] = NAN;
    x.Row(2)[60] = -INFINITY;
    const HostTensor out = Multiply(x, PackQuantized(weight));
    for (int i = 0; i < 32; ++i) {
      EXPECT_EQ(std::isfinite(out.values[i]), i / 8 != 1 && i / 8 != 2 && i % 8 != 5) << i;
    }
  }
}

// Int8 does not hold these inputs, and one term of it would be a hundred times further out.
TEST_P(QuantizedOpsTest, QuantizedHeadScoresAndSamples) {
  constexpr int kRows = 3;
  const HostQuantMatrix weight(Width(2100), 64,
                               {.code = CodeType::kInt6, .span = 64, .has_steps = true}, random());
  const Matrix head = PackQuantized(weight);
  const HostTensor x = RandomTensor(kRows, head.cols, 0.5);
  const Tensor input = Upload(x);
  const std::span<float> tile = NewTile(head.rows);
  const std::vector<ScoreRow> targets(kRows, {.target = 2099});
  const std::vector<SampleRow> greedy(kRows, {.rules = {.temperature = 0}});
  std::vector<RowLogprobs> scored(kRows);
  std::vector<RowLogprobs> sampled(kRows);
  Run({.score_requests = targets, .scored = scored, .sample_requests = greedy, .sampled = sampled},
      [&](const StepViews& step) {
        backend().Score(input, head, step.score_requests, tile, step.scored);
        backend().Sample(input, head, step.sample_requests, /*pool_tokens=*/{}, tile, step.sampled);
      });
  const std::vector<Expected> all_logits = Product(x, weight.values);
  for (int row = 0; row < kRows; ++row) {
    const auto logits =
        std::span(all_logits).subspan(static_cast<size_t>(row) * head.rows, head.rows);
    double sum = 0;
    for (const Expected& logit : logits) sum += std::exp(logit.value);
    const double margin = 1e-4 + (2 * std::ranges::max(logits, {}, &Expected::slack).slack);
    EXPECT_NEAR(scored[row].chosen.logprob, logits[2099].value - std::log(sum), margin);
    EXPECT_NEAR(sampled[row].chosen.logprob,
                logits[sampled[row].chosen.token].value - std::log(sum), margin);
    EXPECT_NEAR(logits[sampled[row].chosen.token].value,
                std::ranges::max(logits, {}, &Expected::value).value, margin);
  }
}

}  // namespace
}  // namespace cistern
