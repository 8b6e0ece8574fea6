// The logprobs that Score and Sample report.
#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "tests/kernels/backend_fixture.h"

namespace cistern {
namespace {

std::vector<double> ReferenceLogprobs(std::span<const float> x, const HostTensor& head) {
  std::vector<double> logits(head.rows);
  for (int token = 0; token < head.rows; ++token) logits[token] = Dot(x, head.Row(token));
  const double max = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - max);
  for (double& logit : logits) logit -= max + std::log(sum);
  return logits;
}

void ExpectLogprobs(const RowLogprobs& row, int num_top, const std::vector<double>& expected,
                    double tolerance) {
  EXPECT_TRUE(row.finite);
  EXPECT_NEAR(row.chosen.logprob, expected.at(row.chosen.token), tolerance);
  std::vector<double> best(num_top);
  std::ranges::partial_sort_copy(expected, best, std::greater());
  std::set<TokenId> listed;
  for (int k = 0; k < num_top; ++k) {
    EXPECT_NEAR(row.top[k].logprob, best[k], tolerance);
    EXPECT_NEAR(expected.at(row.top[k].token), best[k], tolerance);
    EXPECT_TRUE(listed.insert(row.top[k].token).second);
  }
}

class ScoringTest : public BackendTest {
 protected:
  // Tensor cores cut sums off, and a logit near 16 has a last place of 2e-6.
  static double Tolerance() { return on_cpu() ? 1e-5 : 2e-5; }

  HostTensor RandomHead(int vocab_size, int cols, DType cpu_dtype) {
    return RandomTensor(vocab_size, cols, 1, on_cpu() ? cpu_dtype : operand_dtype());
  }

  std::vector<ScoreRow> RandomRows(int count, int vocab_size) {
    std::vector<ScoreRow> rows(count);
    for (int i = 0; i < count; ++i) {
      rows[i] = {.target = RandomTokens(1, vocab_size)[0],
                 .num_top = std::min(vocab_size, (20 + (5 * i)) % (kMaxTopLogprobs + 1))};
    }
    rows.front().target = vocab_size - 1;
    return rows;
  }

  std::vector<RowLogprobs> Score(Tensor x, const Matrix& head, std::span<const ScoreRow> rows) {
    std::vector<RowLogprobs> out(x.rows);
    const std::span<float> tile = NewTile(head.rows);
    Run({.score_requests = rows, .scored = out}, [&](const StepViews& step) {
      backend().Score(x, head, step.score_requests, tile, step.scored);
    });
    return out;
  }

  std::vector<RowLogprobs> Sample(Tensor x, const Matrix& head, std::span<const SampleRow> rows) {
    std::vector<RowLogprobs> out(x.rows);
    const std::span<float> tile = NewTile(head.rows);
    Run({.sample_requests = rows, .sampled = out}, [&](const StepViews& step) {
      backend().Sample(x, head, step.sample_requests, /*pool_tokens=*/{}, tile, step.sampled);
    });
    return out;
  }

  std::vector<TokenId> TopTokens(const std::vector<float>& logits, int num_top) {
    const std::vector<ScoreRow> rows = {{.target = 0, .num_top = num_top}};
    const RowLogprobs out = Score(Ones(1), HeadFor(logits), rows)[0];
    std::vector<TokenId> tokens(num_top);
    std::ranges::transform(out.top, out.top + num_top, tokens.begin(), &TokenLogprob::token);
    return tokens;
  }
};
CISTERN_TEST_EVERY_BACKEND(ScoringTest);

TEST_P(ScoringTest, MatchesTheReferenceForAnyVocabulary) {
  for (const int vocab_size : {1, 3, 31, 2048, 4099, kMaxTestVocabSize}) {
    SCOPED_TRACE(vocab_size);
    const HostTensor head = RandomHead(vocab_size, on_cpu() ? 9 : 8, DType::kBf16);
    const HostTensor x = RandomTensor(vocab_size < kMaxTestVocabSize ? 53 : 5, head.cols);
    const std::vector<ScoreRow> rows = RandomRows(x.rows, vocab_size);
    const std::vector<RowLogprobs> out = Score(Upload(x), Pack(head), rows);
    for (int i = 0; i < x.rows; ++i) {
      EXPECT_EQ(out[i].chosen.token, rows[i].target);
      ExpectLogprobs(out[i], rows[i].num_top,
                     ReferenceLogprobs(AsMultiplied(x, head.dtype).Row(i), head), Tolerance());
    }
  }
}

TEST_P(ScoringTest, EachLogitIsMultipliedByItsRowsFactor) {
  const HostTensor head = RandomHead(2100, 8, DType::kBf16);
  const HostTensor x = RandomTensor(3, head.cols);
  const std::vector<float> factors = RandomFloats(RoundUp(head.rows, kMatrixRowAlignment), 0.5F);
  HostTensor scaled = head;
  for (int token = 0; token < head.rows; ++token) {
    for (float& weight : scaled.Row(token)) weight *= factors[token];
  }
  Matrix matrix = Pack(head);
  matrix.row_factors = UploadList(factors).data();
  const std::vector<ScoreRow> score_rows = RandomRows(x.rows, head.rows);
  const std::vector<SampleRow> sample_rows(x.rows, {.num_top = 5});
  const std::vector<RowLogprobs> scored = Score(Upload(x), matrix, score_rows);
  const std::vector<RowLogprobs> sampled = Sample(Upload(x), matrix, sample_rows);
  for (int i = 0; i < x.rows; ++i) {
    const std::vector<double> expected =
        ReferenceLogprobs(AsMultiplied(x, head.dtype).Row(i), scaled);
    ExpectLogprobs(scored[i], score_rows[i].num_top, expected, Tolerance());
    ExpectLogprobs(sampled[i], 5, expected, Tolerance());
  }
}

TEST_P(ScoringTest, MoreRowsThanTheTileHoldsEachGetTheirOwnLogprobs) {
  const HostTensor head = RandomHead(33, 8, DType::kBf16);
  const HostTensor x = RandomTensor((2 * test_device::LogitsTileRows(capacity())) + 3, head.cols);
  std::vector<ScoreRow> score_rows = RandomRows(x.rows, head.rows);
  std::vector<SampleRow> sample_rows;
  for (ScoreRow& row : score_rows) {
    row.num_top %= 3;
    sample_rows.push_back({.rules = {.temperature = 0}, .num_top = row.num_top});
  }
  const std::vector<RowLogprobs> scored = Score(Upload(x), Pack(head), score_rows);
  const std::vector<RowLogprobs> sampled = Sample(Upload(x), Pack(head), sample_rows);
  for (int i = 0; i < x.rows; ++i) {
    SCOPED_TRACE(i);
    const std::vector<double> expected =
        ReferenceLogprobs(AsMultiplied(x, head.dtype).Row(i), head);
    EXPECT_EQ(scored[i].chosen.token, score_rows[i].target);
    EXPECT_EQ(expected.at(sampled[i].chosen.token), std::ranges::max(expected));
    ExpectLogprobs(scored[i], score_rows[i].num_top, expected, Tolerance());
    ExpectLogprobs(sampled[i], score_rows[i].num_top, expected, Tolerance());
  }
}

// e^logit overflows in the one row and vanishes in the other, where padding of zero would win.
TEST_P(ScoringTest, LogitsFarFromZeroKeepTheirDifferences) {
  for (const float level : {-1000.0F, 1000.0F}) {
    std::vector<float> logits(70, level);
    logits[41] += 8;
    logits[69] += 4;
    const HostTensor head = HostTensor::Of(70, logits, DType::kF32);
    const std::vector<ScoreRow> rows = {{.target = 3, .num_top = 4}};
    ExpectLogprobs(Score(Ones(1), HeadFor(logits), rows)[0], 4, ReferenceLogprobs({{1.0F}}, head),
                   Tolerance());
  }
}

TEST_P(ScoringTest, EqualTokensAreListedLowestIdFirst) {
  std::vector<float> logits(5000, -1);
  for (const TokenId token : {4999, 7, 2048, 2047}) logits[token] = 3;
  EXPECT_EQ(TopTokens(logits, 6), (std::vector<TokenId>{7, 2047, 2048, 4999, 0, 1}));
}

// At some stride, all of them fall to one thread or one lane.
TEST_P(ScoringTest, LikeliestTokensAreFoundAtAnyStride) {
  for (const int stride : {1, 32, 128, 256}) {
    std::vector<float> logits(4096, -1);
    std::vector<TokenId> expected;
    for (int rank = 0; rank < 16; ++rank) {
      expected.push_back((rank * 7 % 16) * stride);
      logits[expected.back()] = static_cast<float>(16 - rank);
    }
    EXPECT_EQ(TopTokens(logits, 16), expected);
  }
}

TEST_P(ScoringTest, BitsDoNotDependOnBatchOrThreads) {
  capacity().cuda.batch_invariant = true;
  const Matrix head = Pack(RandomHead(6001, 24, DType::kF16));
  const HostTensor x = RandomTensor(55, 24);
  const std::vector<ScoreRow> rows = RandomRows(x.rows, head.rows);
  const std::vector<RowLogprobs> whole = Score(Upload(x), head, rows);
  for (int first = 0, count = 1; first < x.rows; first += count++) {
    UseThreads(1 + (count % 3));
    const std::vector<RowLogprobs> part =
        Score(Upload(x.Rows(first, count)), head, std::span(rows).subspan(first, count));
    for (int i = 0; i < count; ++i) {
      const int num_top = rows[first + i].num_top;
      EXPECT_EQ(Flatten(part[i], num_top), Flatten(whole[first + i], num_top));
    }
  }
}

TEST_P(ScoringTest, SampleReportsScoresBitsWhateverShapesTheDraw) {
  capacity().cuda.batch_invariant = true;
  const Matrix head = Pack(RandomHead(6001, 32, DType::kBf16));
  const Tensor x = Upload(RandomTensor(55, 32));
  std::vector<ScoreRow> score_rows = RandomRows(x.rows, head.rows);
  const std::vector<LogitBias> biases = {{.token = 5, .bias = 25}};
  std::vector<SampleRow> rows(x.rows);
  for (int i = 0; i < x.rows; ++i) {
    rows[i] = {.rules = {.temperature = static_cast<float>(i % 3), .top_p = 0.9F},
               .logit_bias = std::span(biases).first(i % 2),
               .choice = i,
               .num_top = score_rows[i].num_top};
  }
  const std::vector<RowLogprobs> sampled = Sample(x, head, rows);
  for (int i = 0; i < x.rows; ++i) score_rows[i].target = sampled[i].chosen.token;
  const std::vector<RowLogprobs> scored = Score(x, head, score_rows);
  for (int i = 0; i < x.rows; ++i) {
    EXPECT_EQ(Flatten(sampled[i], rows[i].num_top), Flatten(scored[i], rows[i].num_top));
  }
}

TEST_P(ScoringTest, OneLogitThatIsNotFiniteFlagsItsRowAlone) {
  constexpr int kVocabSize = 2100;
  // No product of f16 numbers overflows. There the huge inputs are infinite, as are all their
  // logits.
  const float huge_weight = operand_dtype() == DType::kF16 ? 1e4F : 1e30F;
  std::vector<float> inputs;
  for (const float input : {1.0F, 1e30F, -1e30F, std::numeric_limits<float>::quiet_NaN(), -1.0F}) {
    inputs.push_back(input);
    inputs.insert(inputs.end(), Width(1) - 1, 0);
  }
  const Tensor x = Upload(HostTensor::Of(5, inputs, operand_dtype()));
  for (const TokenId bad_token : {0, 1000, kVocabSize - 1}) {
    std::vector<float> weights(kVocabSize, 1 / huge_weight);
    weights[bad_token] = huge_weight;
    const Matrix head = HeadFor(weights);
    for (const std::vector<RowLogprobs>& out :
         {Score(x, head, RandomRows(5, kVocabSize)),
          Sample(x, head, std::vector<SampleRow>(5, {.num_top = 2}))}) {
      for (int i = 0; i < x.rows; ++i) {
        EXPECT_EQ(out[i].finite, i == 0 || i == 4) << i;
        EXPECT_EQ(std::isfinite(out[i].chosen.logprob), out[i].finite);
        EXPECT_GE(out[i].chosen.token, 0);
        EXPECT_LT(out[i].chosen.token, kVocabSize);
      }
    }
  }
}

}  // namespace
}  // namespace cistern
