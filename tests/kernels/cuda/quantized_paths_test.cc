// The CUDA back end's paths for quantised matrices, which it chooses among unless batch-invariant.
// CMake runs this again with FP8, and with each fault that makes the back end give up a path.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <string_view>
#include <vector>

#include "tests/kernels/quantized_fixture.h"

namespace cistern {
namespace {

constexpr QuantFormat kFp8ByRow = {.code = CodeType::kFp8, .span = 1 << 20};
constexpr int kManyRows = 70;

bool IsBroken(std::string_view part) {
  const char* broken = std::getenv("GPUSIM_BREAK");
  return broken != nullptr && broken == part;
}

bool UsesFp8(int rows) {
  cudaDeviceProp properties{};
  EXPECT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  return (10 * properties.major) + properties.minor >= 89 && rows > 32 && !IsBroken("fp8") &&
         (rows <= 48 || !IsBroken("fp8-columns"));
}

// The E4M3 number that is nearest, by trying each. Of two, the one with the even code.
double NearestFp8(double value) {
  double best = 0;
  for (int code = 1; code < 0x7F; ++code) {
    const double level = std::copysign(Fp8Value(code), value);
    const double gain = std::abs(best - value) - std::abs(level - value);
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = level;
  }
  return best;
}

class QuantizedPathsTest : public QuantizedFixture {
 protected:
  QuantizedPathsTest() {
    capacity().cuda.batch_invariant = false;
    capacity().max_num_batched_tokens = 128;
  }

  // Integers up to 7, with one that large in each row, times a power of two. E4M3 holds them.
  HostTensor Fp8Inputs(int rows, int cols) {
    std::vector<float> values;
    for (int i = 0; i < rows * cols; ++i) {
      const int integer = i % cols == 1 ? 7 : static_cast<int>(random()() % 15) - 7;
      values.push_back(std::ldexp(static_cast<float>(integer), -4 - (i / cols % 5)));
    }
    return HostTensor::Of(rows, values, operand_dtype());
  }

  // FP8 weights that are all `code`, or that are `code` on the diagonal and zero elsewhere.
  Matrix Fp8Matrix(int rows, int cols, uint8_t code, float scale, bool is_diagonal) {
    HostQuantMatrix weight(rows, cols, kFp8ByRow, random());
    for (int i = 0; i < rows; ++i) {
      const QuantRow row(std::span(weight.unpacked), weight.format, cols, i);
      row.scales[0] = scale;
      std::ranges::fill(row.codes, is_diagonal ? 0 : code);
      row.codes[i] = code;
    }
    return PackQuantized(weight);
  }

  void ExpectExactWeights(int rows, const HostQuantMatrix& weight) {
    const HostTensor x = ExactInputs(rows, weight.values.cols);
    std::vector<Expected> expected = Product(x, weight.values);
    for (Expected& each : expected) each.slack = 0;
    EXPECT_TRUE(Near(Multiply(x, PackQuantized(weight)), expected, kTolerance));
  }
};
CISTERN_TEST_EVERY_BACKEND(QuantizedPathsTest);

// A wrong kernel is replaced, and would then pass every other test.
TEST_P(QuantizedPathsTest, StartUpGivesUpOnlyThePathsThatAreBroken) {
  for (const auto& [name, format] : TestQuantFormats()) PackQuantized({8, 512, format, random()});
  const std::string warning = backend().Describe().warning;
  EXPECT_EQ(warning.find("quantised weights") != std::string::npos, IsBroken("mma")) << warning;
  EXPECT_EQ(warning.find("FP8") != std::string::npos, IsBroken("fp8")) << warning;
}

TEST_P(QuantizedPathsTest, FusedKernelDoesNotRoundTheWeights) {
  for (const auto& [name, format] : TestQuantFormats()) {
    SCOPED_TRACE(name);
    ExpectExactWeights(format.code == CodeType::kFp8 ? 32 : 59, {40, 288, format, random()});
  }
}

// The first leaves one of 16 warps without a tile. The second has more panels than a GPU has
// multiprocessors, and so takes fewer warps.
TEST_P(QuantizedPathsTest, FusedKernelTakesLongRowsAndManyPanels) {
  const QuantFormat format = {.code = CodeType::kInt5, .span = 96, .offset = OffsetType::kMinimum};
  ExpectExactWeights(3, {8, 129 * kQuantRun, format, random()});
  ExpectExactWeights(2, {Affordable(6152, 520), Affordable(2304, 512), format, random()});
}

TEST_P(QuantizedPathsTest, FusedKernelTakesTheLargestFormatAndAnyZeroPoint) {
  ExpectExactWeights(9, {32,
                         544,
                         {.code = CodeType::kInt6,
                          .span = 64,
                          .scale_type = DType::kF32,
                          .has_steps = true,
                          .offset = OffsetType::kMinimum},
                         random()});
  HostQuantMatrix weight(256, 32, {.code = CodeType::kInt4, .offset = OffsetType::kZeroPoint},
                         random());
  for (int i = 0; i < weight.values.rows; ++i) {
    const QuantRow row(std::span(weight.unpacked), weight.format, 32, i);
    row.scales[0] = 0x1p-7F;
    row.zero_points[0] = i;
    std::ranges::transform(row.codes, weight.values.Row(i).begin(),
                           [i](int code) { return static_cast<float>(code - i) / 128; });
  }
  ExpectExactWeights(2, weight);
}

TEST_P(QuantizedPathsTest, ManyRowsFillABandWithItsBias) {
  constexpr int kFirst = 8;
  constexpr int kOutputs = 40;
  for (const auto& [name, format] : TestQuantFormats()) {
    SCOPED_TRACE(name);
    const HostQuantMatrix weight(kOutputs, 96, format, random());
    Matrix band = PackQuantized(weight);
    band.first_output = kFirst;
    const HostTensor x = Fp8Inputs(kManyRows, band.cols);
    const HostTensor before = RandomTensor(kManyRows, 64);
    const std::vector<float> bias = RandomFloats(before.cols);
    const Tensor input = Upload(x);
    const Tensor out = Upload(before);
    const std::span<const float> biases = UploadList(bias);
    Run([&] { backend().MatMul(input, band, biases, out); });

    const std::vector<Expected> own = Product(x, weight.values, std::span(bias).subspan(kFirst));
    std::vector<Expected> expected(before.values.size());
    for (int i = 0; i < std::ssize(expected); ++i) {
      const int output = (i % before.cols) - kFirst;
      expected[i] = output < 0 || output >= kOutputs ? Expected{before.values[i]}
                                                     : own[(i / before.cols * kOutputs) + output];
    }
    EXPECT_TRUE(Near(Download(out), expected, kTolerance));
  }
}

// Each row picks one column, so the output is the rounded weights themselves.
TEST_P(QuantizedPathsTest, MatrixLargerThanTheScratchIsUnpackedInSlabs) {
  constexpr int kCols = 1024;
  spec().hidden_size = kCols;
  const HostQuantMatrix weight(808, kCols, {.code = CodeType::kInt4, .span = 128}, random());
  std::vector<int> order(kCols);
  std::iota(order.rbegin(), order.rend(), 0);
  Matrix matrix = PackQuantized(weight);
  matrix.input_order = UploadList(order).data();
  HostTensor x = HostTensor::Of(kManyRows, std::vector<float>(kManyRows * kCols), operand_dtype());
  std::vector<Expected> expected;
  for (int row = 0; row < kManyRows; ++row) {
    x.Row(row)[order[14 * row]] = 1;
    for (int i = 0; i < matrix.rows; ++i) expected.push_back({weight.values.Row(i)[14 * row]});
  }
  EXPECT_TRUE(Near(Multiply(x, matrix), expected, /*tolerance=*/0));
}

TEST_P(QuantizedPathsTest, Fp8RoundsEachRowByItsOwnLargestNumber) {
  constexpr int kCols = 96;
  const Matrix identity = Fp8Matrix(kCols, kCols, /*code=*/0x78, 0x1p-8F, /*is_diagonal=*/true);
  for (const int rows : {32, 40, kManyRows}) {
    SCOPED_TRACE(rows);
    HostTensor x = RandomTensor(rows, kCols);
    std::vector<Expected> expected;
    for (int row = 0; row < rows; ++row) {
      // The larger the outlier, the more of the row is subnormal. The first row is all zeros.
      const float scale = std::ldexp(1.0F, (row % 13) - 6);
      x.Row(row)[row] = (row % 2 == 0 ? 448 : -448) * scale;
      if (row == 0) std::ranges::fill(x.Row(row), 0);
      for (const float value : x.Row(row)) {
        expected.push_back({UsesFp8(rows) ? NearestFp8(value / scale) * scale : value});
      }
    }
    EXPECT_TRUE(Near(Multiply(x, identity), expected, /*tolerance=*/1e-6));
  }
}

TEST_P(QuantizedPathsTest, Fp8SumsDoNotOverflowAndAFaultStaysInItsRow) {
  constexpr int kCols = 128;
  const Matrix largest = Fp8Matrix(8, kCols, /*code=*/0x7E, 0x1p-9F, /*is_diagonal=*/false);
  HostTensor x =
      HostTensor::Of(kManyRows, std::vector<float>(kManyRows * kCols, 1), operand_dtype());
  x.Row(1)[3] = NAN;
  x.Row(2)[100] = -INFINITY;
  const HostTensor out = Multiply(x, largest);
  for (int i = 0; i < std::ssize(out.values); ++i) {
    if (i / 8 == 1 || i / 8 == 2) {
      EXPECT_FALSE(std::isfinite(out.values[i])) << i;
    } else {
      EXPECT_EQ(out.values[i], kCols * 448 / 512) << i;
    }
  }
}

TEST_P(QuantizedPathsTest, PositionsAreAddedExactly) {
  const HostQuantMatrix table(40, 96, {.code = CodeType::kInt5, .span = 64}, random());
  const Matrix matrix = PackQuantized(table);
  HostTensor residual = RandomTensor(8, matrix.cols, 1, DType::kF32);
  const Tensor sums = Upload(residual);
  const std::vector<BlockId> blocks(BlocksFor(40));
  const std::vector<BatchSequence> batch = {{0, 8, 29, blocks.data()}};
  Run({.batch = batch},
      [&](const StepViews& step) { backend().AddPositions(step.batch, matrix, sums); });
  for (size_t i = 0; i < residual.values.size(); ++i) {
    residual.values[i] += table.values.values[(29 * matrix.cols) + i];
  }
  EXPECT_TRUE(SameBits(Download(sums), residual));
}

TEST_P(QuantizedPathsTest, HeadWithRowFactorsScoresFewRowsAndMany) {
  const HostQuantMatrix weight(45, 64, kFp8ByRow, random());
  const std::vector<float> factors = RandomFloats(64);
  Matrix head = PackQuantized(weight);
  head.row_factors = UploadList(factors).data();
  const std::span<float> tile = NewTile(head.rows);
  for (const int rows : {2, kManyRows}) {
    const HostTensor x = ExactInputs(rows, head.cols);
    const Tensor input = Upload(x);
    const std::vector<ScoreRow> targets(rows, {.target = 44});
    std::vector<RowLogprobs> scored(rows);
    Run({.score_requests = targets, .scored = scored}, [&](const StepViews& step) {
      backend().Score(input, head, step.score_requests, tile, step.scored);
    });
    const std::vector<Expected> logits = Product(x, weight.values);
    for (int row = 0; row < rows; ++row) {
      double sum = 0;
      double slack = 0;
      for (int i = 0; i < head.rows; ++i) {
        sum += std::exp(factors[i] * logits[(row * head.rows) + i].value);
        slack = std::max(slack, std::abs(factors[i]) * logits[(row * head.rows) + i].slack);
      }
      EXPECT_NEAR(scored[row].chosen.logprob,
                  (factors[44] * logits[(row * head.rows) + 44].value) - std::log(sum),
                  1e-4 + (2 * slack));
    }
  }
}

}  // namespace
}  // namespace cistern
