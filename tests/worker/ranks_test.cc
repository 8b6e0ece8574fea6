// Several workers that share one model, on threads of this process, connected over loopback.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <deque>
#include <future>
#include <vector>

#include "common/model/shard.h"
#include "tests/kernels/test_masks.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/test_worker.h"
#include "worker/service/cpu_device.h"

namespace cistern {
namespace {

using Logprobs = std::vector<TokenLogprob>;
using std::chrono::milliseconds;

class Ranks {
 public:
  Ranks(const TestCheckpoint& checkpoint, int count) {
    capacity_.num_ranks = count;
    checkpoint.Write(dir_.path());
    for (int rank = 0; rank < count; ++rank) workers_.emplace_back(CpuDevice());
    Restart();
  }

  Worker& operator[](int rank) { return workers_[rank]; }
  Epoch epoch() const { return epoch_; }

  std::vector<std::string> Initialize(milliseconds timeout) {
    ++epoch_;
    step_ = StepId();
    std::vector<std::string> offers;
    offers.reserve(workers_.size());
    for (int rank = 0; rank < capacity_.num_ranks; ++rank) {
      offers.push_back(
          workers_[rank]
              .Initialize(epoch_, dir_.path(), capacity_, {.rank = rank, .timeout = timeout})
              .value());
    }
    return offers;
  }

  void Restart(milliseconds timeout = std::chrono::minutes(10)) {
    const std::vector<std::string> offers = Initialize(timeout);
    std::vector<std::future<absl::StatusOr<BackendReport>>> joins;
    joins.reserve(workers_.size());
    for (Worker& worker : workers_) {
      joins.push_back(std::async(std::launch::async, &Worker::Connect, &worker, epoch_, offers));
    }
    for (auto& join : joins) EXPECT_THAT(join.get(), IsOk());
  }

  // The next step, which the other ranks have yet to be given.
  std::future<absl::StatusOr<Logprobs>> Begin(int rank, const std::vector<Chunk>& chunks) {
    const StepPlan plan = {epoch_, StepId(step_.value() + 1), chunks};
    return std::async(std::launch::async, [this, rank, plan]() -> absl::StatusOr<Logprobs> {
      Logprobs logprobs;
      RETURN_IF_ERROR(
          workers_[rank].Step(plan, [&](const StepResult& result) { logprobs = result.logprobs; }));
      return logprobs;
    });
  }

  Logprobs Step(const std::vector<Chunk>& chunks) {
    std::vector<std::future<absl::StatusOr<Logprobs>>> steps;
    steps.reserve(capacity_.num_ranks);
    for (int rank = 0; rank < capacity_.num_ranks; ++rank) steps.push_back(Begin(rank, chunks));
    ++step_;
    Logprobs first = steps[0].get().value();
    for (auto& step : std::span(steps).subspan(1)) EXPECT_EQ(step.get().value(), first);
    return first;
  }

 private:
  TempDir dir_;
  Capacity capacity_ = {.num_blocks = 8,
                        .max_model_len = 64,
                        .max_num_seqs = 4,
                        .max_num_batched_tokens = 64,
                        .kv_format = KvFormat::kF32,
                        .takes_masks = true};
  std::deque<Worker> workers_;
  Epoch epoch_;
  StepId step_;
};

// Scores a prompt with every alternative, and draws a token.
Chunk Demanding(uint64_t sequence, const std::vector<int>& blocks) {
  Chunk chunk = Scoring(FirstChunk(sequence, Prompt(30), blocks));
  chunk.start =
      SequenceStart{.tokens = Prompt(30),
                    .num_prompt_tokens = 30,
                    .sampling = {.rules = {.repetition_penalty = 1.3F, .top_p = 0.9F, .seed = 5},
                                 .num_top_logprobs = kMaxTopLogprobs},
                    .num_top_prompt_logprobs = kMaxTopLogprobs};
  return chunk;
}

// Three KV heads with two queries each, and widths that no number of ranks divides.
TestCheckpoint Uneven(bool tied) {
  return MakeCheckpoint({.vocab_size = 333,
                         .intermediate_size = 71,
                         .num_heads = 6,
                         .num_kv_heads = 3,
                         .tied_head = tied,
                         .biases = !tied});
}

TEST(RanksTest, AnyNumberOfRanksGivesOneRanksLogprobs) {
  for (const bool tied : {false, true}) {
    const Logprobs expected = Ranks(Uneven(tied), 1).Step({Demanding(1, {3, 1})});
    for (const int count : {2, 3, 4, 6}) {
      SCOPED_TRACE(count);
      const Logprobs actual = Ranks(Uneven(tied), count).Step({Demanding(1, {3, 1})});
      ASSERT_EQ(actual.size(), expected.size());
      for (size_t i = 0; i < actual.size(); ++i) {
        ASSERT_EQ(actual[i].token, expected[i].token) << i;
        ASSERT_NEAR(actual[i].logprob, expected[i].logprob, 1e-4) << i;
      }
    }
  }
}

TEST(RanksTest, SampledTokenScoresTheSameBitsInAnotherBatch) {
  Ranks ranks(Uneven(false), 3);
  const TokenLogprob sampled = ranks.Step({FirstChunk(1, Prompt(9), {0})}).at(0);
  std::vector<TokenId> tokens = Prompt(9);
  tokens.push_back(sampled.token);
  const Logprobs scored =
      ranks.Step({Scoring(FirstChunk(2, tokens, {1})), FirstChunk(3, Prompt(20, 1), {2, 3})});
  EXPECT_EQ(scored.at(8), sampled);
}

TEST(RanksTest, RanksDrawFromAMaskThatReachesThemAtDifferentTimes) {
  Ranks ranks(Uneven(false), 2);
  const StepMasks masks = {ranks.epoch(), StepId(1), {MaskOf({332}, 333)}};
  ASSERT_THAT(ranks[0].PutMasks(masks), IsOk());
  auto first = ranks.Begin(0, {Masked(Demanding(1, {0, 1}))});
  auto second = ranks.Begin(1, {Masked(Demanding(1, {0, 1}))});
  EXPECT_EQ(second.wait_for(milliseconds(50)), std::future_status::timeout);
  ASSERT_THAT(ranks[1].PutMasks(masks), IsOk());
  const Logprobs logprobs = first.get().value();
  EXPECT_EQ(logprobs.at(logprobs.size() - LogprobsPerPosition(kMaxTopLogprobs)).token, 332);
  EXPECT_EQ(second.get().value(), logprobs);
}

TEST(RanksTest, RankThatWaitsForAnotherIsFreedByTheNextEpoch) {
  Ranks ranks(Uneven(true), 2);
  const Logprobs before = ranks.Step({Demanding(1, {0, 1})});
  auto stuck = ranks.Begin(0, {Demanding(2, {2, 3})});
  ASSERT_EQ(stuck.wait_for(milliseconds(200)), std::future_status::timeout);
  ranks.Restart();
  EXPECT_FALSE(stuck.get().ok());
  EXPECT_EQ(ranks.Step({Demanding(3, {0, 1})}), before);
}

TEST(RanksTest, SilentRankTimesOutAndTheFailureSpreadsAtOnce) {
  Ranks ranks(Uneven(true), 2);
  ranks.Restart(milliseconds(300));
  for (const int rank : {1, 0}) {
    EXPECT_TRUE(absl::IsUnavailable(ranks.Begin(rank, {Demanding(1, {0, 1})}).get().status()));
    EXPECT_EQ(ranks[rank].GetState().num_sequences, 0);
  }
}

TEST(RanksTest, EndOfTheEpochFreesARankThatWaitsToConnect) {
  Ranks ranks(Uneven(true), 2);
  for (const int rank : {0, 1}) {
    const std::vector<std::string> offers = ranks.Initialize(std::chrono::minutes(10));
    auto join =
        std::async(std::launch::async, &Worker::Connect, &ranks[rank], ranks.epoch(), offers);
    join.wait_for(milliseconds(200));
    ranks[rank].EndEpoch(ranks.epoch());
    join.wait();
    EXPECT_FALSE(ranks.Begin(rank, {Demanding(1, {0, 1})}).get().ok());
  }
}

TEST(ShardTest, ModelThatWouldLeaveARankIdleIsRefusedByName) {
  const TempDir dir;
  Uneven(true).Write(dir.path());
  const ModelLayout model = InspectModel(dir.path()).value();
  EXPECT_THAT(ShardOf(model, 0, 7), FailsWith("6 attention heads are too few for 7 ranks"));
  EXPECT_THAT(ShardOf(model, 0, 5), FailsWith("333 tokens are too few for 5 ranks"));
  EXPECT_THAT(ShardOf(model, 2, 2), FailsWith("no rank 2 of 2"));
}

}  // namespace
}  // namespace cistern
