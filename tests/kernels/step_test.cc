// What a back end does around its ops: loading, warming up, and handing over a step.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/row_masks.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/test_masks.h"

namespace cistern {
namespace {

constexpr int kVocabSize = 50;
constexpr int kHidden = 64;  // Also the size of the one head.
constexpr int kNumSequences = 5;
constexpr int kLength = 560;
constexpr int kNumBlocks = kNumSequences * BlocksFor(kLength);
constexpr int kNumTop = 2;

// The least model that uses every list of a step.
struct Model {
  void Forward(Backend& backend, const StepViews& step) const {
    const int rows = static_cast<int>(step.tokens.size());
    const auto head_input = [&](std::span<const int> chosen) {
      const Tensor input = gathered.Rows(0, static_cast<int>(chosen.size()));
      backend.GatherRows(operand.Rows(0, rows), chosen, input);
      return input;
    };
    backend.Embed(table, step.tokens, /*scale=*/1, hidden.Rows(0, rows));
    backend.StoreTokens(step.batch, step.tokens, pool_tokens);
    backend.RotaryAngles(step.batch, frequencies, /*magnitude=*/1, angles.Rows(0, rows));
    backend.AddAndNorm({}, hidden.Rows(0, rows), {.epsilon = 1e-5F, .scale = norm},
                       operand.Rows(0, rows));
    backend.MatMul(operand.Rows(0, rows), projection, /*bias=*/{}, qkv.Rows(0, rows));
    backend.RopeAndWriteKv(step.batch, angles.Rows(0, rows), qkv.Rows(0, rows), kv);
    backend.Attention(step.batch, qkv.Rows(0, rows), kv, {.scale = 0.125F}, operand.Rows(0, rows));
    if (!step.scored_rows.empty()) {
      backend.Score(head_input(step.scored_rows), table, step.score_requests, tile, step.scored);
    }
    if (!step.sampled_rows.empty()) {
      backend.Sample(head_input(step.sampled_rows), table, step.sample_requests, pool_tokens, tile,
                     step.sampled);
    }
  }

  Matrix table, projection;
  std::span<const float> norm, frequencies;
  Tensor hidden, angles, operand, qkv, gathered;
  std::span<float> tile;
  std::span<TokenId> pool_tokens;
  KvLayer kv;
};

// All that some steps leave behind.
struct Outcome {
  std::vector<TokenLogprob> logprobs;
  std::vector<TokenId> pool_tokens;
  HostTensor pool;
};

class StepTest : public BackendTest {
 protected:
  // Runs the same prefill, decoding and mixed steps each time, in a new pool.
  Outcome RunSteps(bool warm_up) {
    random().seed(2);
    spec() = {.vocab_size = kVocabSize,
              .hidden_size = kHidden,
              .layers = {{.mixer = {.num_heads = 1, .num_kv_heads = 1, .head_size = kHidden},
                          .feed_forward = {.intermediate_size = kHidden}}}};
    capacity().num_blocks = kNumBlocks;
    capacity().max_model_len = kLength;
    capacity().max_num_seqs = kNumSequences;
    capacity().max_num_batched_tokens = 24;
    const Model model = NewModel(capacity().max_num_batched_tokens);
    const auto forward = [&](const StepViews& step) { model.Forward(backend(), step); };
    if (warm_up) {
      EXPECT_EQ(backend().WarmUp(forward), absl::OkStatus());
    }

    tables_ = RandomBlockTables(std::vector(kNumSequences, kLength));
    lengths_.assign(kNumSequences, 0);
    Outcome outcome;
    // Long enough for a GPU to cut its context into pieces.
    while (lengths_.back() < 520) Step({0, 0, 0, 0, 24}, forward, outcome.logprobs);
    for (const std::vector<int>& counts : std::vector<std::vector<int>>{{15, 2, 1},
                                                                        {1, 1, 1},
                                                                        {1, 0, 1, 19, 2},
                                                                        {1, 1, 1, 1, 1},
                                                                        {0, 0, 0, 1},
                                                                        {1, 0, 1, 0, 1}}) {
      Step(counts, forward, outcome.logprobs);
    }
    outcome.pool_tokens = DownloadList(model.pool_tokens);
    outcome.pool = Download(
        {model.kv.data, GetParam().kv_dtypes.front(), kNumBlocks, 2 * kHidden * kBlockSize});
    return outcome;
  }

 private:
  Model NewModel(int rows) {
    return {.table = Pack(RandomTensor(kVocabSize, kHidden, 0.25F)),
            .projection = Pack(RandomTensor(3 * kHidden, kHidden, 0.125F)),
            .norm = UploadList(RandomFloats(kHidden)),
            .frequencies = UploadList(RandomFloats(kHidden / 2)),
            .hidden = NewTensor(rows, kHidden, DType::kF32),
            .angles = NewTensor(rows, kHidden, DType::kF32),
            .operand = NewTensor(rows, kHidden),
            .qkv = NewTensor(rows, 3 * kHidden),
            .gathered = NewTensor(rows, kHidden),
            .tile = NewTile(kVocabSize),
            .pool_tokens = UploadList(std::vector<TokenId>(kNumBlocks * kBlockSize, -1)),
            .kv = NewPool(kNumBlocks, 1, kHidden, KvFormatOf(GetParam().kv_dtypes.front()))};
  }

  // Adds so many tokens to each sequence. A chunk's last row is sampled, and the others are scored.
  // Sequence 2 is masked, and must draw the token whose id is its length.
  void Step(const std::vector<int>& counts, Backend::Ops ops, std::vector<TokenLogprob>& logprobs) {
    std::vector<BatchSequence> batch;
    std::vector<int> scored_rows;
    std::vector<int> sampled_rows;
    std::vector<SampleRow> draws;
    std::vector<int> masked;
    int num_rows = 0;
    for (size_t i = 0; i < counts.size(); ++i) {
      if (counts[i] == 0) continue;
      batch.push_back({num_rows, counts[i], lengths_[i], tables_[i].data()});
      for (int row = 1; row < counts[i]; ++row) scored_rows.push_back(num_rows++);
      sampled_rows.push_back(num_rows++);
      lengths_[i] += counts[i];
      if (i == 2) masked.push_back(static_cast<int>(draws.size()));
      draws.push_back({.rules = {.presence_penalty = static_cast<float>(i % 2), .seed = i},
                       .num_top = kNumTop,
                       .block_table = tables_[i].data(),
                       .position = lengths_[i]});
    }
    const std::vector<TokenId> tokens = RandomTokens(num_rows, kVocabSize);
    const std::vector<ScoreRow> targets(scored_rows.size(), {.target = 7, .num_top = kNumTop});
    std::vector<RowLogprobs> out(num_rows);
    const TokenMask mask = MaskOf({lengths_[2]}, kVocabSize);
    const auto await = [&] { return std::span(&mask, 1); };
    const RowMasks masks = {.requests = masked, .await = await};
    Run({.batch = batch,
         .tokens = tokens,
         .scored_rows = scored_rows,
         .score_requests = targets,
         .scored = std::span(out).first(targets.size()),
         .sampled_rows = sampled_rows,
         .sample_requests = draws,
         .sampled = std::span(out).last(draws.size()),
         .masks = masked.empty() ? nullptr : &masks},
        ops);
    for (const int request : masked)
      EXPECT_EQ(out[targets.size() + request].chosen.token, lengths_[2]);
    for (const RowLogprobs& row : out) {
      EXPECT_TRUE(row.finite);
      std::ranges::copy(Flatten(row, kNumTop), std::back_inserter(logprobs));
    }
  }

  std::vector<std::vector<BlockId>> tables_;
  std::vector<int> lengths_;
};
CISTERN_TEST_EVERY_BACKEND(StepTest);

TEST_P(StepTest, DescribesHowItComputes) {
  const BackendReport report = backend().Describe();
  EXPECT_TRUE(report.description.ends_with(GetParam().description)) << report.description;
  EXPECT_TRUE(report.warning.ends_with(GetParam().warning)) << report.warning;
  EXPECT_EQ(report.warning.empty(), GetParam().warning.empty()) << report.warning;
}

TEST_P(StepTest, StoreCopiesAnyNumberOfBytesAndNoMore) {
  for (const size_t size : {size_t{1}, backend().LoadBuffer().size() + 3}) {
    std::vector<std::byte> expected(size + 2, std::byte{0xFF});
    const std::span<std::byte> bytes = std::span(expected).subspan(1, size);
    for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<std::byte>(i % 251);
    const std::span<std::byte> memory = Allocate(expected.size());
    EXPECT_EQ(backend().Store(bytes, &memory[1]), absl::OkStatus());
    EXPECT_TRUE(DownloadList(memory) == expected) << size;
  }
}

TEST_P(StepTest, StoreTokensFillsEachRowsSlotAndNoOther) {
  const std::vector<std::vector<BlockId>> tables = RandomBlockTables({1, 1100, 17, 48});
  const std::vector<BatchSequence> batch = {{0, 1, 0, tables[0].data()},
                                            {1, 1090, 7, tables[1].data()},
                                            {1091, 1, 16, tables[2].data()},
                                            {1092, 17, 31, tables[3].data()}};
  const std::vector<TokenId> tokens = RandomTokens(1109, kMaxTestVocabSize);
  std::vector<TokenId> expected(75 * kBlockSize, -1);
  const std::span<TokenId> pool = UploadList(expected);
  for (const BatchSequence& sequence : batch) {
    for (int i = 0; i < sequence.num_rows; ++i) {
      const auto [block, slot] = std::div(sequence.position + i, kBlockSize);
      expected.at((sequence.block_table[block].value() * kBlockSize) + slot) =
          tokens[sequence.first_row + i];
    }
  }
  Run({.batch = batch, .tokens = tokens},
      [&](const StepViews& step) { backend().StoreTokens(step.batch, step.tokens, pool); });
  EXPECT_EQ(DownloadList(pool), expected);
}

// After WarmUp a back end may pad steps and replay them. Neither may show, even in an unused slot.
TEST_P(StepTest, WarmUpChangesNoBitOfResultsOrPool) {
  capacity().cuda.batch_invariant = true;
  const Outcome cold = RunSteps(/*warm_up=*/false);
  for (const bool use_graphs : {true, false}) {
    capacity().cuda.use_graphs = use_graphs;
    const Outcome warm = RunSteps(/*warm_up=*/true);
    EXPECT_EQ(warm.logprobs, cold.logprobs) << use_graphs;
    EXPECT_EQ(warm.pool_tokens, cold.pool_tokens) << use_graphs;
    EXPECT_TRUE(SameBits(warm.pool, cold.pool)) << use_graphs;
  }
}

TEST_P(StepTest, WithoutBatchInvarianceWarmUpChangesOnlyRounding) {
  const Outcome cold = RunSteps(/*warm_up=*/false);
  const Outcome warm = RunSteps(/*warm_up=*/true);
  EXPECT_EQ(warm.pool_tokens, cold.pool_tokens);
  EXPECT_TRUE(std::ranges::equal(warm.pool.values, cold.pool.values,
                                 [](float a, float b) { return std::isnan(a) == std::isnan(b); }));
  // The likeliest token's logprob, unlike the token, moves no further than the logits do.
  for (size_t i = 0; i < cold.logprobs.size(); i += LogprobsPerPosition(kNumTop)) {
    EXPECT_NEAR(warm.logprobs[i].logprob, cold.logprobs[i].logprob,
                RoundingError(8, operand_dtype()));
  }
}

}  // namespace
}  // namespace cistern
