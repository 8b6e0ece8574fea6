// The tokens that Sample draws, against a reference that sorts.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <set>
#include <vector>

#include "kernels/row_masks.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/sampling_reference.h"
#include "tests/kernels/test_masks.h"

namespace cistern {
namespace {

using Tokens = std::set<TokenId>;

std::vector<SamplingRules> EachRule() {
  return {
      {},
      {.temperature = 0.6F},
      {.temperature = 5},
      {.min_p = 0.1F},
      {.top_k = 7},
      {.top_k = 100000},
      {.top_p = 0.6F},
      {.temperature = 2, .top_k = 20, .top_p = 0.7F},
      {.temperature = 1.5F, .min_p = 0.2F, .top_k = 60, .top_p = 0.8F},
      {.repetition_penalty = 1.7F},
      {.frequency_penalty = 0.5F},
      {.presence_penalty = -1.5F},
      {.repetition_penalty = 0.7F, .frequency_penalty = -0.2F, .presence_penalty = 1, .top_k = 30}};
}

// The request, with the first seed after its own whose uniform is in [low, high).
DrawRequest WithUniformIn(double low, double high, DrawRequest request) {
  double uniform = -1;
  while (uniform < low || uniform >= high) {
    ++request.rules.seed;
    uniform = ReferenceUniform(request);
  }
  return request;
}

// Copies whose uniforms lie one in each equal part of [0, 1). They miss no token that has two such
// parts of the probability.
std::vector<DrawRequest> Spread(const DrawRequest& request, int count) {
  std::vector<DrawRequest> requests(count);
  for (int i = 0; i < count; ++i) {
    requests[i] = WithUniformIn(1.0 * i / count, (i + 1.0) / count, request);
  }
  return requests;
}

// Pearson's test, with rare tokens pooled in order of id, at about five standard deviations.
testing::AssertionResult Fits(const std::vector<TokenId>& draws,
                              const std::vector<double>& probabilities) {
  std::vector<int> counts(probabilities.size());
  for (const TokenId token : draws) {
    if (probabilities.at(token) == 0) return testing::AssertionFailure() << "drew token " << token;
    ++counts[token];
  }
  double statistic = 0;
  double num_bins = 0;
  double expected = 0;
  double observed = 0;
  for (size_t token = 0; token < counts.size(); ++token) {
    expected += probabilities[token] * static_cast<double>(draws.size());
    observed += counts[token];
    if (expected < 20) continue;
    statistic += (observed - expected) * (observed - expected) / expected;
    ++num_bins;
    expected = observed = 0;
  }
  // By Wilson and Hilferty, the cube root of the mean term is nearly normal.
  const double variance = 2 / (9 * num_bins);
  if (std::cbrt(statistic / num_bins) < 1 - variance + (5 * std::sqrt(variance))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "chi-squared is " << statistic << " in " << num_bins;
}

class SamplingTest : public BackendTest {
 protected:
  using Masks = std::vector<std::optional<TokenMask>>;  // One for each row, or none at all.

  // In as few steps as hold the rows.
  std::vector<RowLogprobs> SampleLogprobs(const std::vector<float>& logits,
                                          std::span<const SampleRow> rows,
                                          std::span<const TokenId> pool_tokens,
                                          const Masks& masks) {
    const Matrix head = HeadFor(logits);
    const std::span<float> tile = NewTile(head.rows);
    std::vector<RowLogprobs> out(rows.size());
    for (size_t first = 0; first < rows.size(); first += capacity().max_num_seqs) {
      const size_t count = std::min<size_t>(capacity().max_num_seqs, rows.size() - first);
      const Tensor ones = Ones(static_cast<int>(count));
      std::vector<int> masked;
      std::vector<TokenMask> step_masks;
      for (size_t i = first; i < std::min(first + count, masks.size()); ++i) {
        if (!masks[i]) continue;
        masked.push_back(static_cast<int>(i - first));
        step_masks.push_back(masks[i].value_or(nullptr));
      }
      const auto await = [&] { return std::span<const TokenMask>(step_masks); };
      const RowMasks row_masks = {.requests = masked, .await = await};
      Run({.sample_requests = rows.subspan(first, count),
           .sampled = std::span(out).subspan(first, count),
           .masks = masked.empty() ? nullptr : &row_masks},
          [&](const StepViews& step) {
            backend().Sample(ones, head, step.sample_requests, pool_tokens, tile, step.sampled);
          });
    }
    return out;
  }

  std::vector<TokenId> Sample(const std::vector<float>& logits, std::span<const SampleRow> rows,
                              std::span<const TokenId> pool_tokens = {}, const Masks& masks = {}) {
    std::vector<TokenId> tokens;
    for (const RowLogprobs& row : SampleLogprobs(logits, rows, pool_tokens, masks)) {
      EXPECT_TRUE(row.finite);
      tokens.push_back(row.chosen.token);
    }
    return tokens;
  }

  // The requests' tokens lie in shuffled blocks, with -1 in every other slot.
  std::vector<TokenId> Draw(const std::vector<float>& logits,
                            const std::vector<DrawRequest>& requests) {
    std::vector<int> lengths(requests.size());
    std::ranges::transform(requests, lengths.begin(), &DrawRequest::position);
    const std::vector<std::vector<BlockId>> tables = RandomBlockTables(lengths);
    std::vector<TokenId> pool;
    for (const std::vector<BlockId>& table : tables) {
      pool.insert(pool.end(), table.size() * kBlockSize, -1);
    }
    std::vector<SampleRow> rows;
    Masks masks;
    for (const DrawRequest& request : requests) {
      masks.emplace_back();
      if (!request.allowed.empty())
        masks.back() = MaskOf(request.allowed, static_cast<int>(logits.size()));
      const std::vector<BlockId>& table = tables[rows.size()];
      const int num_prompt_tokens = static_cast<int>(request.prompt.size());
      for (int i = 0; i < request.position(); ++i) {
        pool[(table[i / kBlockSize].value() * kBlockSize) + (i % kBlockSize)] =
            i < num_prompt_tokens ? request.prompt[i] : request.generated[i - num_prompt_tokens];
      }
      rows.push_back({.rules = request.rules,
                      .logit_bias = request.biases,
                      .banned_tokens = request.banned,
                      .choice = request.choice,
                      .block_table = table.data(),
                      .num_prompt_tokens = num_prompt_tokens,
                      .position = request.position()});
    }
    return Sample(logits, rows, UploadList(pool), masks);
  }

  void ExpectDrawsFit(const std::vector<float>& logits, const DrawRequest& request, int count) {
    std::vector<DrawRequest> requests(count, request);
    for (int i = 0; i < count; ++i) requests[i].rules.seed = i;
    EXPECT_TRUE(Fits(Draw(logits, requests), ReferenceProbabilities(logits, request)));
  }

  void ExpectReferenceDraws(const std::vector<float>& logits,
                            const std::vector<DrawRequest>& requests) {
    const std::vector<TokenId> draws = Draw(logits, requests);
    for (size_t i = 0; i < draws.size(); ++i) {
      EXPECT_TRUE(IsReferenceDraw(draws[i], logits, requests[i]))
          << "request " << i << " drew " << draws[i] << " of " << logits.size();
    }
  }

  Tokens Support(const std::vector<float>& logits, const DrawRequest& request) {
    const std::vector<TokenId> draws = Draw(logits, Spread(request, Affordable(300, 16)));
    return {draws.begin(), draws.end()};
  }

  // As HeadFor needs them.
  std::vector<float> RandomLogits(int vocab_size, float deviation = 1) {
    std::vector<float> logits = RandomFloats(vocab_size, deviation);
    for (float& logit : logits) logit = on_cpu() ? logit : std::round(logit * 0x1p18F) * 0x1p-18F;
    return logits;
  }

  // It bans the likeliest token, and has some tokens many times over.
  DrawRequest RandomRequest(const std::vector<float>& logits, const SamplingRules& rules) {
    const int vocab_size = static_cast<int>(logits.size());
    const int length = std::min(vocab_size / 2, 150);
    return {.rules = rules,
            .biases = {{.token = 3, .bias = 2.5F}, {.token = 11, .bias = -100}},
            .banned = {static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin())},
            .prompt = RandomTokens(length, vocab_size),
            .generated = RandomTokens(length, 2 * length / 3)};
  }

  // By turns: a few tokens; most tokens; and runs that fill some words and leave others empty.
  std::vector<TokenId> RandomAllowed(int vocab_size, int turn) {
    if (turn % 3 == 0) return RandomTokens(1 + (turn % 12), vocab_size);
    if (turn % 3 == 1) return RandomTokens(3 * vocab_size, vocab_size);
    std::vector<TokenId> tokens;
    for (const TokenId first : RandomTokens(4, vocab_size)) {
      for (TokenId token = first; token < std::min(first + 100, vocab_size); ++token) {
        tokens.push_back(token);
      }
    }
    return tokens;
  }
};

// On the CPU these heads are f32, so a second arithmetic would run the same code again.
std::vector<BackendKind> KindsThatDiffer() {
  std::vector<BackendKind> kinds = test_device::Kinds();
  std::erase_if(kinds, [](const auto& kind) { return kind.cpu_arithmetic != CpuArithmetic::kF32; });
  return kinds;
}
INSTANTIATE_TEST_SUITE_P(Backends, SamplingTest, testing::ValuesIn(KindsThatDiffer()),
                         testing::PrintToStringParamName());

// Each row of a step has its own rules, tokens and seed, and there are more rows than a tile holds.
TEST_P(SamplingTest, DrawsTheReferencesTokenUnderEachRule) {
  struct Case {
    int vocab_size, count;
  };
  const std::vector<SamplingRules> all_rules = EachRule();
  for (const auto [vocab_size, count] : {Case{29, 650}, {301, 650}, {2051, 260}, {20011, 26}}) {
    const std::vector<float> logits = RandomLogits(vocab_size, 1.5F);
    std::vector<DrawRequest> requests;
    for (int i = 0; i < count; ++i) {
      requests.push_back(RandomRequest(logits, all_rules[(i + 4) % all_rules.size()]));
      requests.back().rules.seed = (uint64_t{random()()} << 32U) + random()();
      requests.back().choice = i % 3;
    }
    ExpectReferenceDraws(logits, requests);
  }
}

TEST_P(SamplingTest, DrawsTheReferencesTokenInALargeVocabulary) {
  const std::vector<float> logits = RandomLogits(kMaxTestVocabSize, 2);
  ExpectReferenceDraws(logits, Spread({.rules = {.top_k = 90000, .top_p = 0.9F}}, 4));
}

TEST_P(SamplingTest, ExtremeUniformsDrawTokensThatWereKept) {
  const DrawRequest lowest = WithUniformIn(0, 1e-7, {});
  const DrawRequest highest = WithUniformIn(1 - 1e-7, 1, {});
  std::vector<DrawRequest> requests;
  for (const SamplingRules& rules : EachRule()) {
    for (const uint64_t seed : {lowest.rules.seed, highest.rules.seed}) {
      requests.push_back({.rules = rules, .banned = {0, 700}});
      requests.back().rules.seed = seed;
    }
  }
  ExpectReferenceDraws(RandomLogits(701, 1.5F), requests);
}

TEST_P(SamplingTest, EveryBiasBanAndEarlierTokenOfTheLongestListsCounts) {
  const std::vector<float> logits = RandomLogits(kMaxLogitBiases + 9);
  DrawRequest request = {.rules = {.repetition_penalty = 1.2F, .frequency_penalty = 0.3F},
                         .prompt = RandomTokens(333, 521),
                         .generated = RandomTokens(1100, 400)};
  for (const float bias : RandomFloats(kMaxLogitBiases)) {
    request.biases.push_back(
        {.token = 520 - static_cast<int>(request.biases.size()), .bias = bias});
  }
  request.banned = RandomTokens(kMaxStopTokens, 521);
  ExpectReferenceDraws(logits, Spread(request, 100));
}

TEST_P(SamplingTest, DrawsFollowTheReferenceDistributionUnderEachRule) {
  for (const int vocab_size : {29, 301}) {
    for (int i = 0; const SamplingRules& rules : EachRule()) {
      SCOPED_TRACE(testing::Message() << "rules " << i++ << ", vocabulary " << vocab_size);
      const std::vector<float> logits = RandomLogits(vocab_size, 1.5F);
      ExpectDrawsFit(logits, RandomRequest(logits, rules), Affordable(8000, 100));
    }
  }
  ExpectDrawsFit(RandomLogits(Affordable(kMaxTestVocabSize, 9000), 2),
                 {.rules = {.top_k = 3000, .top_p = 0.5F}}, 200);
}

TEST_P(SamplingTest, EachOfChoiceAndPositionGivesIndependentDraws) {
  for (const auto counter : {&SampleRow::choice, &SampleRow::position}) {
    std::vector<SampleRow> rows(8000);
    for (int i = 0; i < std::ssize(rows); ++i) rows[i].*counter = i;
    const std::vector<TokenId> draws = Sample(std::vector<float>(8), rows);
    std::vector<TokenId> pairs;
    for (size_t i = 0; i < draws.size(); i += 2) {
      pairs.push_back((8 * draws[i]) + draws[i + 1]);
    }
    EXPECT_TRUE(Fits(pairs, std::vector(64, 1.0 / 64)));
  }
}

TEST_P(SamplingTest, DrawDoesNotDependOnBatchOrThreads) {
  const std::vector<float> logits = RandomLogits(700);
  std::vector<SampleRow> rows(60, {.rules = {.top_p = 0.95F, .seed = 42}});
  for (int i = 0; i < std::ssize(rows); ++i) rows[i].position = i;
  const std::vector<TokenId> together = Sample(logits, rows);
  UseThreads(1);
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(Sample(logits, std::span(rows).subspan(i, 1))[0], together[i]);
  }
}

TEST_P(SamplingTest, DegenerateRulesAreGreedyAndTakeTheLowestId) {
  std::vector<float> logits = RandomLogits(3000);
  logits[300] = logits[2999] = 6;
  for (const SamplingRules& rules :
       std::vector<SamplingRules>{{.temperature = 0},
                                  {.temperature = 1e-40F},
                                  {.top_k = 1},
                                  {.top_p = 0},
                                  {.top_p = 1e-40F},
                                  {.temperature = 3e38F, .top_k = 1}}) {
    EXPECT_EQ(Support(logits, {.rules = rules}), Tokens{300});
    EXPECT_EQ(Support(logits, {.rules = rules, .banned = {300}}), Tokens{2999});
  }
  EXPECT_EQ(Support(logits, {.rules = {.min_p = 1}}), (Tokens{300, 2999}));
}

TEST_P(SamplingTest, CutsThroughEqualTokensKeepTheLowerIds) {
  std::vector<float> logits(400, -200);
  for (const TokenId token : {5, 127, 128, 260, 399}) logits[token] = 0;
  logits[128] = -0.0F;
  EXPECT_EQ(Support(logits, {.rules = {.top_k = 3}}), (Tokens{5, 127, 128}));
  EXPECT_EQ(Support(logits, {.rules = {.top_k = 4, .top_p = 0.5F}}), (Tokens{5, 127}));
  EXPECT_EQ(Support(logits, {.rules = {.top_p = 0.61F}}), (Tokens{5, 127, 128, 260}));
  const LogitBias least = {.token = 399, .bias = std::numeric_limits<float>::denorm_min()};
  EXPECT_EQ(Support(logits, {.rules = {.top_k = 2}, .biases = {least}}), (Tokens{5, 399}));
}

// Logits that came through 16 bits, or from a model that has collapsed, have long runs of equals.
TEST_P(SamplingTest, CutsThroughThousandsOfEqualTokensMatchTheReference) {
  std::vector<float> logits = RandomFloats(5003);
  for (float& logit : logits) logit = std::round(logit);
  for (const SamplingRules& rules :
       std::vector<SamplingRules>{{.top_k = 2500},
                                  {.top_p = 0.8F},
                                  {.temperature = 3e38F, .top_k = 4000, .top_p = 0.3F}}) {
    ExpectReferenceDraws(logits, Spread({.rules = rules}, 50));
  }
}

TEST_P(SamplingTest, BansHoldAgainstAnyBiasAndTemperature) {
  const std::vector<float> logits = {1, 2, 3, 4};
  for (const float temperature : {3e38F, std::numeric_limits<float>::infinity()}) {
    EXPECT_EQ(
        Support(logits, {.rules = {.repetition_penalty = 2, .temperature = temperature, .top_k = 3},
                         .biases = {{.token = 3, .bias = 3e38F}},
                         .banned = {1, 3},
                         .prompt = {1, 3}}),
        (Tokens{0, 2}));
  }
}

TEST_P(SamplingTest, WithEveryTokenBannedTheLikeliestIsTaken) {
  EXPECT_EQ(Support({1, 5, 3}, {.banned = {0, 1, 2}}), Tokens{1});
}

TEST_P(SamplingTest, PenaltiesThatOverflowStillLeaveTheRightTokens) {
  const std::vector<float> logits = {-9, 8, -7};
  EXPECT_EQ(Support(logits,
                    {.rules = {.repetition_penalty = 1e-44F, .top_p = 0.9F}, .prompt = {0, 1, 2}}),
            Tokens{1});
  EXPECT_EQ(
      Support(logits,
              {.rules = {.repetition_penalty = 3e38F}, .banned = {0, 1}, .prompt = {0, 1, 2}}),
      Tokens{2});
  EXPECT_EQ(Support(logits, {.rules = {.frequency_penalty = -3e38F}, .generated = {0, 0}}),
            Tokens{0});
}

// Masked and unmasked rows are mixed, and there are more than a tile holds.
TEST_P(SamplingTest, DrawsTheReferencesTokenUnderEachRuleAndMask) {
  std::vector<SamplingRules> all_rules = EachRule();
  all_rules.insert(all_rules.end(), {{.temperature = 0}, {.top_k = 1}, {.min_p = 1}, {.top_p = 0}});
  for (const auto& [vocab_size, count] :
       {std::pair(29, 102), {301, 320}, {2048, 102}, {20011, 17}}) {
    const std::vector<float> logits = RandomLogits(vocab_size, 1.5F);
    std::vector<DrawRequest> requests;
    for (int i = 0; i < count; ++i) {
      const SamplingRules& rules = all_rules[i % all_rules.size()];
      requests.push_back(i % 2 == 0 ? RandomRequest(logits, rules) : DrawRequest{.rules = rules});
      requests.back().rules.seed = random()();
      if (i % 7 != 6) requests.back().allowed = RandomAllowed(vocab_size, i);
    }
    ExpectReferenceDraws(logits, requests);
  }
}

TEST_P(SamplingTest, DrawsTheReferencesTokenUnderMasksOfALargeVocabulary) {
  const std::vector<float> logits = RandomLogits(kMaxTestVocabSize, 2);
  std::vector<DrawRequest> requests =
      Spread({.rules = {.top_k = 50, .top_p = 0.9F}}, Affordable(12, 2));
  for (int i = 0; DrawRequest& request : requests) {
    request.allowed = RandomAllowed(kMaxTestVocabSize, ++i);
  }
  ExpectReferenceDraws(logits, requests);
}

TEST_P(SamplingTest, FiltersCountOnlyTheAllowedTokens) {
  std::vector<float> logits(200, 30);
  const std::vector<TokenId> allowed = {31, 32, 130, 199};
  for (const TokenId token : allowed) logits[token] = token == 130 ? -30 : -20;
  const auto support = [&](const SamplingRules& rules) {
    return Support(logits, {.rules = rules, .allowed = allowed});
  };
  EXPECT_EQ(support({.temperature = 0}), Tokens{31});
  EXPECT_EQ(support({.top_k = 2}), (Tokens{31, 32}));
  EXPECT_EQ(support({.top_p = 0.5F}), (Tokens{31, 32}));
  EXPECT_EQ(support({.min_p = 0.9F}), (Tokens{31, 32, 199}));
  EXPECT_EQ(support({.temperature = 3e38F, .top_k = 5}), (Tokens{31, 32, 130, 199}));
}

TEST_P(SamplingTest, MaskHoldsAgainstAnyBiasOrPenaltyAndOutranksBans) {
  const std::vector<float> logits = {1, 2, 3, 4};
  const std::vector<LogitBias> biases = {{.token = 0, .bias = -100}, {.token = 3, .bias = 3e38F}};
  EXPECT_EQ(Support(logits, {.biases = biases, .allowed = {0}}), Tokens{0});
  EXPECT_EQ(Support(logits,
                    {.rules = {.frequency_penalty = -3e38F}, .generated = {2, 2}, .allowed = {1}}),
            Tokens{1});
  EXPECT_EQ(Support(logits, {.biases = biases, .banned = {1, 1}, .allowed = {0, 1}}), Tokens{0});
  EXPECT_EQ(Support(logits, {.biases = biases, .banned = {0, 1}, .allowed = {0, 1}}), Tokens{1});
}

TEST_P(SamplingTest, MasksChangeNoLogprobAndNoOtherRow) {
  constexpr int kVocabSize = 700;
  const std::vector<float> logits = RandomLogits(kVocabSize);
  std::vector<SampleRow> rows(30, {.rules = {.top_p = 0.95F}, .num_top = 3});
  for (int i = 0; i < std::ssize(rows); ++i) rows[i].position = i;
  const std::vector<RowLogprobs> unmasked = SampleLogprobs(logits, rows, {}, {});

  std::vector<TokenId> all(kVocabSize);
  std::iota(all.begin(), all.end(), 0);
  const Masks turns = {std::nullopt, nullptr, MaskOf(all, kVocabSize), MaskOf({5}, kVocabSize)};
  Masks masks;
  for (size_t i = 0; i < rows.size(); ++i) masks.push_back(turns[i % 4]);
  const std::vector<RowLogprobs> masked = SampleLogprobs(logits, rows, {}, masks);

  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  for (size_t i = 0; i < rows.size(); ++i) {
    std::vector<TokenLogprob> expected = Flatten(unmasked[i], 3);
    if (i % 4 == 3) {
      EXPECT_NEAR(masked[i].chosen.logprob, logits[5] - std::log(sum), 1e-5);
      expected.back() = {.token = 5, .logprob = masked[i].chosen.logprob};
    }
    EXPECT_EQ(Flatten(masked[i], 3), expected) << i;
  }
}

}  // namespace
}  // namespace cistern
