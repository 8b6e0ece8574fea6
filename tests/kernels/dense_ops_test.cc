// The ops that do not touch the KV pool or the vocabulary's logits.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>
#include <vector>

#include "tests/kernels/backend_fixture.h"

namespace cistern {
namespace {

using DenseOpsTest = BackendTest;
CISTERN_TEST_EVERY_BACKEND(DenseOpsTest);

// A product may be rounded to 16 bits before its bias is added.
std::vector<Expected> ReferenceMatMul(const HostTensor& x, const HostTensor& weight,
                                      std::span<const float> bias) {
  const bool rounds_twice = !bias.empty() && x.dtype != DType::kF32;
  std::vector<Expected> out;
  for (int row = 0; row < x.rows; ++row) {
    for (int i = 0; i < weight.rows; ++i) {
      const double product = Dot(x.Row(row), weight.Row(i));
      out.push_back({.value = product + (bias.empty() ? 0 : bias[i]),
                     .slack = rounds_twice ? RoundingError(product, x.dtype) : 0});
    }
  }
  return out;
}

// With a shift it is a LayerNorm.
std::vector<Expected> ReferenceNorm(const HostTensor& x, std::span<const float> scale,
                                    float epsilon, std::span<const float> shift = {}) {
  std::vector<Expected> out;
  for (int row = 0; row < x.rows; ++row) {
    const std::span<const float> values = x.Row(row);
    const double mean = shift.empty() ? 0 : std::reduce(values.begin(), values.end(), 0.0) / x.cols;
    double squares = 0;
    for (const float value : values) squares += (value - mean) * (value - mean);
    const double rms = std::sqrt((squares / x.cols) + epsilon);
    for (int i = 0; i < x.cols; ++i) {
      out.push_back(
          {.value = ((values[i] - mean) / rms * scale[i]) + (shift.empty() ? 0 : shift[i])});
    }
  }
  return out;
}

double ReferenceActivation(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kGelu) return x / 2 * std::erfc(-x / std::numbers::sqrt2);
  // (1 + tanh(u)) / 2, without its loss of digits for negative u.
  const double u = std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x));
  return x / (1 + std::exp(-2 * u));
}

TEST_P(DenseOpsTest, MatMulMatchesTheReferenceOnRaggedShapes) {
  struct Shape {
    int rows, outputs, inputs;
  };
  // Tensor cores cut their sums off where the CPU rounds them, so their errors do not cancel.
  const double tolerance = on_cpu() ? 1e-5 : 5e-5;
  for (const DType dtype : GetParam().weight_dtypes) {
    for (const auto [rows, outputs, inputs] :
         {Shape{1, 1, 1}, Shape{1, 200, 65}, Shape{2, 131, 7}, Shape{3, 64, 64}, Shape{4, 33, 2},
          Shape{5, 17, 129}, Shape{6, 96, 31}, Shape{7, 15, 3}, Shape{8, 47, 40}, Shape{251, 70, 9},
          Shape{1, 67, 4099}, Shape{31, 35, 2049}, Shape{2, 4099, 8}, Shape{1, 1, 32},
          Shape{16, 47, 96}, Shape{17, 1100, 32}, Shape{290, 70, 64}, Shape{33, 35, 2080}}) {
      for (const bool biased : {false, true}) {
        SCOPED_TRACE(testing::Message() << rows << " x " << outputs << " x " << inputs);
        const HostTensor x =
            RandomTensor(rows, Width(inputs), 1 / std::sqrt(static_cast<float>(inputs)));
        const HostTensor weight = RandomTensor(Width(outputs), x.cols, 1, dtype);
        const std::vector<float> bias = RandomFloats(biased ? weight.rows : 0);

        const Tensor input = Upload(x);
        const Matrix matrix = Pack(weight);
        const std::span<const float> biases = UploadList(bias);
        const Tensor out = NewTensor(rows, weight.rows);
        Run([&] { backend().MatMul(input, matrix, biases, out); });
        EXPECT_TRUE(
            Near(Download(out), ReferenceMatMul(AsMultiplied(x, dtype), weight, bias), tolerance));
      }
    }
  }
}

// At full size on Hopper: several tiles a block, tiles that two blocks share, and both at once.
TEST_P(DenseOpsTest, MatMulOfFewRowsWithLargeWeightsIsRightAndRepeats) {
  const DType dtype = GetParam().weight_dtypes.front();
  for (const auto& [all_outputs, inputs] : {std::pair{14336, 840}, {4096, 3072}, {9000, 1800}}) {
    const int outputs = on_cpu() ? 40 : Affordable(all_outputs, 40);
    const HostTensor weight = RandomTensor(outputs, inputs, 1, dtype);
    const Matrix matrix = Pack(weight);
    for (const int rows : {3, 12, 24, 41}) {
      SCOPED_TRACE(testing::Message() << rows << " x " << outputs << " x " << inputs);
      const HostTensor x = RandomTensor(rows, inputs, 1 / std::sqrt(static_cast<float>(inputs)));
      const Tensor input = Upload(x);
      const Tensor first = NewTensor(rows, outputs);
      const Tensor second = NewTensor(rows, outputs);
      Run([&] {
        for (const Tensor& out : {first, second}) backend().MatMul(input, matrix, /*bias=*/{}, out);
      });
      EXPECT_TRUE(Near(Download(first),
                       ReferenceMatMul(AsMultiplied(x, dtype), weight, /*bias=*/{}), 5e-5));
      EXPECT_TRUE(SameBits(Download(first), Download(second)));
    }
  }
}

TEST_P(DenseOpsTest, MatMulKeepsEveryBitOfItsInputOrRoundsItToNearestEven) {
  HostTensor x = RandomTensor(19, 64);
  if (on_cpu())
    std::ranges::copy(std::vector{1 + 0x1p-8F, 1 + 0x3p-8F, 0x1p-9F - 2}, x.Row(0).begin());
  for (const DType dtype : GetParam().weight_dtypes) {
    HostTensor identity = RandomTensor(x.cols, x.cols, 1, dtype);
    std::ranges::fill(identity.values, 0);
    for (int i = 0; i < x.cols; ++i) identity.Row(i)[i] = 1;

    const Tensor input = Upload(x);
    const Matrix matrix = Pack(identity);
    const Tensor out = NewTensor(x.rows, x.cols);
    Run([&] { backend().MatMul(input, matrix, /*bias=*/{}, out); });
    EXPECT_TRUE(SameBits(Download(out), AsMultiplied(x, dtype)));
  }
}

TEST_P(DenseOpsTest, MatMulGivesARowTheSameBitsInAnyBatchOnAnyThreads) {
  capacity().cuda.batch_invariant = true;
  for (const DType dtype : GetParam().weight_dtypes) {
    // On AMX, how many passes the second width takes depends on the rows.
    for (const int cols : on_cpu() ? std::vector{2100, 4128} : std::vector{2100}) {
      const HostTensor x = RandomTensor(61, Width(cols));
      const Matrix weight = Pack(RandomTensor(Width(139), x.cols, 1, dtype));
      const std::span<const float> bias = UploadList(RandomFloats(weight.rows));
      const auto multiply = [&](int first, int count) {
        const Tensor input = Upload(x.Rows(first, count));
        const Tensor out = NewTensor(count, weight.rows);
        Run([&] { backend().MatMul(input, weight, bias, out); });
        return Download(out);
      };
      const HostTensor whole = multiply(0, x.rows);
      for (int first = 0, count = 1; first + count <= x.rows; first += count++) {
        UseThreads(1 + (count % 4));
        EXPECT_TRUE(SameBits(multiply(first, count), whole.Rows(first, count))) << count << " rows";
      }
    }
  }
}

TEST_P(DenseOpsTest, EmbedReturnsEachRowExactly) {
  struct Case {
    int rows, cols;
    float deviation;
  };
  for (const DType dtype : GetParam().weight_dtypes) {
    // The smaller deviation is among half precision's subnormal numbers.
    for (const auto [rows, cols, deviation] :
         {Case{77, 19, 1}, {77, 19, 1e-5F}, {3, 4099, 1}, {77, 96, 1}}) {
      const HostTensor table = RandomTensor(rows, Width(cols), deviation, dtype);
      std::vector<TokenId> tokens(rows);
      std::iota(tokens.rbegin(), tokens.rend(), 0);
      HostTensor expected;
      for (const TokenId token : tokens) expected.Append(table.Rows(token, 1));

      const Matrix matrix = Pack(table);
      const Tensor out = NewTensor(rows, table.cols, DType::kF32);
      Run({.tokens = tokens},
          [&](const StepViews& step) { backend().Embed(matrix, step.tokens, 1, out); });
      EXPECT_TRUE(SameBits(Download(out), expected));
    }
  }
}

TEST_P(DenseOpsTest, ScaledEmbeddingAndPositionsAddUp) {
  const std::vector<BlockId> blocks(BlocksFor(70));
  const std::vector<BatchSequence> batch = {{0, 2, 68, blocks.data()}, {2, 3, 0, blocks.data()}};
  const std::vector<int> positions = {68, 69, 0, 1, 2};
  const std::vector<TokenId> tokens = {3, 0, 8, 8, 1};
  for (const DType dtype : GetParam().weight_dtypes) {
    const HostTensor by_token = RandomTensor(9, Width(2053), 1, dtype);
    const HostTensor by_position = RandomTensor(70, by_token.cols, 1, dtype);
    std::vector<Expected> expected;
    for (size_t row = 0; row < tokens.size(); ++row) {
      for (int i = 0; i < by_token.cols; ++i) {
        expected.push_back(
            {(2.5 * by_token.Row(tokens[row])[i]) + by_position.Row(positions[row])[i]});
      }
    }
    const Matrix token_table = Pack(by_token);
    const Matrix position_table = Pack(by_position);
    const Tensor out = NewTensor(5, by_token.cols, DType::kF32);
    Run({.batch = batch, .tokens = tokens}, [&](const StepViews& step) {
      backend().Embed(token_table, step.tokens, 2.5F, out);
      backend().AddPositions(step.batch, position_table, out);
    });
    EXPECT_TRUE(Near(Download(out), expected, 1e-6));
  }
}

TEST_P(DenseOpsTest, GatherRowsCopiesTheRowsNamed) {
  for (const DType dtype : {operand_dtype(), DType::kF32}) {
    const HostTensor x = RandomTensor(9, Width(3001), 1, dtype);
    const std::vector<int> rows = {8, 0, 3, 3, 5};
    HostTensor expected;
    for (const int row : rows) expected.Append(x.Rows(row, 1));

    const std::vector<TokenId> tokens(x.rows);
    const std::vector<ScoreRow> requests(rows.size());
    std::vector<RowLogprobs> scored(rows.size());
    const Tensor input = Upload(x);
    const Tensor out = NewTensor(expected.rows, x.cols, dtype);
    Run({.tokens = tokens, .scored_rows = rows, .score_requests = requests, .scored = scored},
        [&](const StepViews& step) { backend().GatherRows(input, step.scored_rows, out); });
    EXPECT_TRUE(SameBits(Download(out), expected));
  }
}

TEST_P(DenseOpsTest, AddAndNormMatchesTheReferenceWithADeltaOrNone) {
  constexpr float kEpsilon = 0.01F;
  for (const int cols : {1, 7, 64, 579, 8203}) {
    for (const int variant : {0, 1, 2, 3}) {
      const bool has_delta = variant % 2 == 1;
      const NormKind kind = variant < 2 ? NormKind::kRms : NormKind::kLayer;
      SCOPED_TRACE(testing::Message() << cols << " columns, variant " << variant);
      HostTensor x = RandomTensor(cols < 1000 ? 23 : 7, Width(cols), 1, DType::kF32);
      // Real residual streams have zeros, and numbers whose squares half precision cannot hold.
      std::ranges::fill(x.Row(0), 0);
      x.Row(1).back() = 1e5F;
      const HostTensor delta = RandomTensor(x.rows, x.cols);
      const std::vector<float> weight = RandomFloats(x.cols);
      const std::vector<float> shift = RandomFloats(kind == NormKind::kLayer ? x.cols : 0);
      HostTensor sum = x;
      for (size_t i = 0; has_delta && i < sum.values.size(); ++i) sum.values[i] += delta.values[i];

      const Norm norm = {kind, kEpsilon, UploadList(weight), UploadList(shift)};
      const auto normalize = [&](int first, int count) {
        const Tensor added = has_delta ? Upload(delta.Rows(first, count)) : Tensor();
        const Tensor residual = Upload(x.Rows(first, count));
        const Tensor out = NewTensor(count, x.cols);
        Run([&] { backend().AddAndNorm({.values = added}, residual, norm, out); });
        EXPECT_TRUE(SameBits(Download(residual), sum.Rows(first, count)));
        return Download(out);
      };
      const HostTensor whole = normalize(0, x.rows);
      EXPECT_TRUE(Near(whole, ReferenceNorm(sum, weight, kEpsilon, shift), 1e-6));
      EXPECT_TRUE(SameBits(normalize(5, 1), whole.Rows(5, 1)));
    }
  }
}

// Gemma's scales make some of these numbers too large for half precision.
TEST_P(DenseOpsTest, UpdateWithItsOwnNormIsAddedIn32Bits) {
  constexpr float kEpsilon = 0.01F;
  for (const int cols : {Width(7), Width(8203)}) {
    const HostTensor delta = RandomTensor(3, cols, 0.3F);
    const std::vector<float> delta_scale = RandomFloats(cols, 1e5F);
    const std::vector<float> scale = RandomFloats(cols);
    const HostTensor x = RandomTensor(delta.rows, cols, 1, DType::kF32);
    std::vector<Expected> sums = ReferenceNorm(delta, delta_scale, kEpsilon);
    for (size_t i = 0; i < sums.size(); ++i) sums[i].value += x.values[i];

    const ResidualDelta update = {Upload(delta), UploadList(delta_scale)};
    const Norm norm = {.epsilon = kEpsilon, .scale = UploadList(scale)};
    const Tensor residual = Upload(x);
    const Tensor out = NewTensor(x.rows, cols);
    Run([&] { backend().AddAndNorm(update, residual, norm, out); });
    EXPECT_TRUE(Near(Download(residual), sums, 2e-6));
    EXPECT_TRUE(Near(Download(out), ReferenceNorm(Download(residual), scale, kEpsilon), 2e-6));
  }
}

TEST_P(DenseOpsTest, NormHeadsScalesEachQueryAndKeyAndLeavesTheValues) {
  constexpr float kEpsilon = 0.01F;
  constexpr int kNumQueries = 9;
  constexpr int kNumKvHeads = 2;
  for (const int size : {on_cpu() ? 6 : 64, 96, 256}) {
    const HostTensor qkv = RandomTensor(3, (kNumQueries + (2 * kNumKvHeads)) * size, 0.3F);
    const HostTensor scales = RandomTensor(2, size, 1, DType::kF32);
    const HostTensor heads = HostTensor::Of(qkv.rows * qkv.cols / size, qkv.values, qkv.dtype);
    std::vector<Expected> expected;
    for (int i = 0; i < heads.rows; ++i) {
      const int head = i % (qkv.cols / size);
      if (head >= kNumQueries + kNumKvHeads) {
        for (const float value : heads.Row(i)) expected.push_back({.value = value});
        continue;
      }
      const std::span<const float> scale = scales.Row(head < kNumQueries ? 0 : 1);
      std::ranges::copy(ReferenceNorm(heads.Rows(i, 1), scale, kEpsilon),
                        std::back_inserter(expected));
    }
    const Tensor tensor = Upload(qkv);
    const std::span<const float> both = UploadList(scales.values);
    const KvLayer kv = {.num_kv_heads = kNumKvHeads, .head_size = size};
    Run([&] { backend().NormHeads(tensor, kv, both, kEpsilon); });
    EXPECT_TRUE(Near(Download(tensor), expected, 1e-6)) << size;
  }
}

TEST_P(DenseOpsTest, ActivationsMatchTheReferenceForSmallAndHugeInputs) {
  using enum Activation;
  const float huge = operand_dtype() == DType::kF16 ? 1e4F : 1e15F;
  for (const auto& [activation, gated] :
       {std::pair(kSilu, true), {kGeluTanh, true}, {kGeluTanh, false}, {kGelu, false}}) {
    for (const float deviation : {0.01F, 3.0F, 200.0F, huge}) {
      for (const int cols : {Width(1), Width(21), Width(300), Width(4099)}) {
        const HostTensor x = RandomTensor(cols < 1000 ? 17 : 2, gated ? 2 * cols : cols, deviation);
        std::vector<Expected> expected;
        for (int row = 0; row < x.rows; ++row) {
          for (int i = 0; i < cols; ++i) {
            const double factor = gated ? x.Row(row)[cols + i] : 1;
            expected.push_back({.value = ReferenceActivation(activation, x.Row(row)[i]) * factor});
          }
        }
        const Tensor input = Upload(x);
        const Tensor out = NewTensor(x.rows, cols);
        Run([&, kind = activation] { backend().Activate(kind, input, out); });
        EXPECT_TRUE(Near(Download(out), expected, 1e-6))
            << static_cast<int>(activation) << ", " << deviation << ", " << cols << " columns";
      }
    }
  }
}

TEST_P(DenseOpsTest, RotaryAnglesAreAccurateAtLargePositions) {
  constexpr float kMagnitude = 1.25F;
  capacity().max_model_len = 1 << 20;
  capacity().max_num_seqs = 2;
  std::vector<float> frequencies = {1, 0.7498942F, 0.01F, 1e-6F, 0};
  frequencies.resize(Width(5), 0.3F);
  const std::vector<BlockId> blocks(BlocksFor(capacity().max_model_len));
  const std::vector<BatchSequence> batch = {
      {.first_row = 0, .num_rows = 2, .position = 0, .block_table = blocks.data()},
      {.first_row = 2, .num_rows = 3, .position = 1000000, .block_table = blocks.data()}};
  std::vector<Expected> expected;
  for (const float position : {0.0F, 1.0F, 1000000.0F, 1000001.0F, 1000002.0F}) {
    for (const float rate : frequencies)
      expected.push_back({kMagnitude * std::cos(double{position * rate})});
    for (const float rate : frequencies)
      expected.push_back({kMagnitude * std::sin(double{position * rate})});
  }
  const std::span<const float> rates = UploadList(frequencies);
  const Tensor out = NewTensor(5, 2 * Width(5), DType::kF32);
  Run({.batch = batch},
      [&](const StepViews& step) { backend().RotaryAngles(step.batch, rates, kMagnitude, out); });
  EXPECT_TRUE(Near(Download(out), expected, 2e-7));
}

}  // namespace
}  // namespace cistern
