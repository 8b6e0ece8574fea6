// What a worker holds, when it lets go, and what it refuses.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <climits>
#include <cmath>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "tests/support/status_matchers.h"
#include "tests/worker/test_worker.h"

namespace cistern {
namespace {

using ::testing::Optional;
using ::testing::Pair;

class AccountingTest : public ::testing::Test {
 protected:
  // Sequences, then blocks.
  std::pair<int, int> Held() {
    const WorkerState state = worker_->GetState();
    return {state.num_sequences, state.num_blocks_held};
  }

  // A fresh epoch in which sequence 1 has filled blocks 0 and 1, and half of block 2.
  void StartWithOneSequence() {
    worker_.StartNextEpoch();
    ASSERT_THAT(worker_.Step({FirstChunk(1, Prompt(40), {0, 1, 2})}), IsOk());
  }

  void ExpectRefused(std::vector<Chunk> chunks, const char* message) {
    StartWithOneSequence();
    EXPECT_THAT(worker_.Step(std::move(chunks)), FailsWith(message));
    EXPECT_THAT(Held(), Pair(0, 0));
  }

  TestWorker worker_;
};

TEST_F(AccountingTest, LastSequenceIsReleasedWithoutAnotherStep) {
  StartWithOneSequence();
  EXPECT_THAT(Held(), Pair(1, 3));
  EXPECT_THAT(*worker_.Release(1, {1}), Optional(IsOk()));
  EXPECT_THAT(Held(), Pair(0, 0));
  EXPECT_EQ(worker_->GetState().last_step, StepId(1));
}

TEST_F(AccountingTest, ReleaseWaitsForItsStepWithoutHoldingUpOthers) {
  StartWithOneSequence();
  const Acknowledgement late = worker_.Release(3, {1});
  const Acknowledgement unborn = worker_.Release(2, {2});
  EXPECT_EQ(*unborn, std::nullopt);

  ASSERT_THAT(worker_.Step({NextChunk(1, 40), FirstChunk(2, Prompt(5), {7})}), IsOk());
  EXPECT_THAT(*unborn, Optional(IsOk()));
  EXPECT_EQ(*late, std::nullopt);
  EXPECT_THAT(Held(), Pair(1, 3));

  ASSERT_THAT(worker_.Step({NextChunk(1, 41)}), IsOk());
  EXPECT_THAT(*late, Optional(IsOk()));
  EXPECT_THAT(Held(), Pair(0, 0));
}

TEST_F(AccountingTest, ReleaseAndStateDoNotWaitForALaterStep) {
  StartWithOneSequence();
  worker_.DuringSteps([this] {
    std::thread([this] {
      EXPECT_THAT(Held(), Pair(2, 4));
      EXPECT_THAT(*worker_.Release(1, {1}), Optional(IsOk()));
    }).join();
  });
  ASSERT_THAT(worker_.Step({FirstChunk(2, Prompt(40), {0, 1, 3}, 32)}), IsOk());
  EXPECT_THAT(Held(), Pair(1, 3));
}

TEST_F(AccountingTest, ReleaseThatNamesTooEarlyAStepWaitsForTheRunningOne) {
  StartWithOneSequence();
  Acknowledgement acknowledgement;
  worker_.DuringSteps([&] {
    acknowledgement = worker_.Release(1, {1});
    EXPECT_EQ(*acknowledgement, std::nullopt);
  });
  ASSERT_THAT(worker_.Step({NextChunk(1, 40)}), IsOk());
  EXPECT_THAT(*acknowledgement, Optional(IsOk()));
  EXPECT_THAT(Held(), Pair(0, 0));
}

TEST_F(AccountingTest, RepeatedReleaseSparesTheBlocksNextHolder) {
  StartWithOneSequence();
  worker_.Release(1, {1, 1});
  ASSERT_THAT(worker_.Step({FirstChunk(2, Prompt(20, 1), {1, 0})}), IsOk());
  EXPECT_THAT(*worker_.Release(1, {1, 99}), Optional(IsOk()));
  EXPECT_THAT(Held(), Pair(1, 2));
}

TEST_F(AccountingTest, EndOfAnEpochDropsEverythingAndFailsWaitingReleases) {
  StartWithOneSequence();
  const Acknowledgement waiting = worker_.Release(2, {1});
  worker_->EndEpoch(worker_.epoch());
  EXPECT_THAT(*waiting, Optional(FailsWith("ended before step 2")));
  EXPECT_THAT(Held(), Pair(0, 0));
  EXPECT_THAT(*worker_.Release(2, {1}), Optional(FailsWith("has ended")));
  EXPECT_THAT(worker_.Step({FirstChunk(2, Prompt(5), {0})}), FailsWith("has ended"));
}

TEST_F(AccountingTest, WaitingReleasesAreBounded) {
  Acknowledgement last;
  for (int i = 0; i < 1000; ++i) last = worker_.Release(5, {1});
  EXPECT_THAT(*last, Optional(FailsWith("too many releases")));
}

TEST_F(AccountingTest, OldEpochChangesNothing) {
  const Epoch old = worker_.epoch();
  StartWithOneSequence();
  const auto refused = FailsWith("the epoch is 2, not 1");
  EXPECT_THAT(worker_->Step({old, StepId(2), {NextChunk(1, 40)}}, [](const StepResult&) {}),
              refused);
  absl::Status release;
  worker_->FinishAndRelease({old, StepId(1), {SequenceId(1)}},
                            [&](const absl::Status& status) { release = status; });
  EXPECT_THAT(release, refused);
  EXPECT_THAT(worker_->Sleep(old), refused);
  EXPECT_THAT(worker_->Initialize(old, worker_.dir(), kTestCapacity, {}), FailsWith("not after 2"));
  worker_->EndEpoch(old);
  EXPECT_THAT(worker_.Step({NextChunk(1, 40)}), IsOk());
}

TEST_F(AccountingTest, NewEpochForgetsBlocksButReadsNoFile) {
  StartWithOneSequence();
  std::filesystem::remove_all(worker_.dir());
  worker_.StartNextEpoch();
  EXPECT_THAT(Held(), Pair(0, 0));
  EXPECT_THAT(worker_.Step({FirstChunk(2, Prompt(20), {0, 3}, 16)}), FailsWith("not been filled"));
  EXPECT_THAT(worker_->Initialize(Epoch(9), worker_.dir(), {}, {}), FailsWith("restart it"));
  EXPECT_THAT(worker_->Initialize(Epoch(9), "other", kTestCapacity, {}), FailsWith("restart it"));
}

TEST_F(AccountingTest, StepOutOfOrderIsRefused) {
  worker_.NextPlan({});
  EXPECT_THAT(worker_.Step({}), FailsWith("step 2: out of order"));
}

TEST_F(AccountingTest, ReleasedBlockIsAHitUntilItIsWritten) {
  StartWithOneSequence();
  worker_.Release(1, {1});
  ASSERT_THAT(worker_.Step({FirstChunk(2, Prompt(40), {0, 1, 5}, 32)}), IsOk());
  worker_.Release(2, {2});
  ASSERT_THAT(worker_.Step({FirstChunk(3, Prompt(3), {1})}), IsOk());
  worker_.Release(3, {3});
  EXPECT_THAT(worker_.Step({FirstChunk(4, Prompt(40), {0, 1, 5}, 32)}),
              FailsWith("block 1 is not a hit"));
}

TEST_F(AccountingTest, SlotsAreReusedInAnyOrderAndRunOut) {
  for (const int sequence : {50, 10, 30, 20, 60, 40}) {
    ASSERT_THAT(worker_.Step({FirstChunk(sequence, Prompt(sequence / 10), {sequence / 10})}),
                IsOk());
  }
  worker_.Release(6, {30, 60});
  ASSERT_THAT(worker_.Step({FirstChunk(5, Prompt(9), {3}), FirstChunk(45, Prompt(8), {6})}),
              IsOk());
  ASSERT_THAT(worker_.Step({NextChunk(50, 5), NextChunk(10, 1), NextChunk(45, 8)}), IsOk());
  ASSERT_THAT(worker_.Step({NextChunk(20, 2), NextChunk(5, 9), NextChunk(40, 4)}), IsOk());
  EXPECT_THAT(worker_.Step({FirstChunk(70, Prompt(1), {9})}), FailsWith("all 6 slots are held"));
}

TEST_F(AccountingTest, MisuseOfABlockIsRefused) {
  ExpectRefused({FirstChunk(2, Prompt(5), {2})}, "block 2 cannot be written");
  ExpectRefused({FirstChunk(2, Prompt(20), {4, 4})}, "block 4 cannot be written");
  ExpectRefused({FirstChunk(2, Prompt(5), {4}), NextChunk(1, 40, {4})}, "cannot be written");
  ExpectRefused({FirstChunk(2, Prompt(5), {32})}, "block 32 is outside the pool");
  ExpectRefused({FirstChunk(2, Prompt(20), {-1, 4}, 16)}, "block -1 is outside the pool");
  ExpectRefused({FirstChunk(2, Prompt(50), {0, 1, 2, 4}, 48)}, "block 2 is not a hit");
  ExpectRefused({FirstChunk(2, Prompt(20, 1), {0, 4}, 16)}, "holds other tokens");
  ExpectRefused({FirstChunk(2, Prompt(16, 1), {4}), FirstChunk(3, Prompt(20, 1), {4, 5}, 16)},
                "has not been filled");

  std::vector<TokenId> from_second_block = Prompt(40);
  from_second_block.erase(from_second_block.begin(), from_second_block.begin() + kBlockSize);
  ExpectRefused({FirstChunk(2, from_second_block, {1, 4}, 16)}, "followed another prefix");
}

TEST_F(AccountingTest, ChunkThatDoesNotFollowOnIsRefused) {
  ExpectRefused({NextChunk(2, 0)}, "sequence 2: is not held");
  ExpectRefused({FirstChunk(1, Prompt(5), {4})}, "has started already");
  ExpectRefused({NextChunk(1, 40), NextChunk(1, 40)}, "two chunks");
  ExpectRefused({NextChunk(1, 39)}, "position is 39, but 40");
  ExpectRefused({NextChunk(1, 41)}, "position is 41, but 40");
  ExpectRefused(std::vector(4, NextChunk(1, 40)), "the number of chunks");
  ExpectRefused({FirstChunk(2, Prompt(64), {4, 5, 6, 7}), NextChunk(1, 40)}, "sum of num_tokens");

  worker_.StartNextEpoch();
  ASSERT_THAT(worker_.Step({FirstChunk(1, Prompt(16), {0})}), IsOk());
  EXPECT_THAT(worker_.Step({NextChunk(1, 16)}), FailsWith("the number of blocks is 1"));
}

TEST_F(AccountingTest, EveryValueOutOfRangeIsRefusedByName) {
  const std::vector<std::pair<const char*, std::function<void(Chunk&)>>> cases = {
      {"position is -16", [](Chunk& c) { c.position = -16; }},
      {"position is 32", [](Chunk& c) { c.position = 32; }},
      {"inside a block", [](Chunk& c) { c.position = 1; }},
      {"num_tokens is 0", [](Chunk& c) { c.num_tokens = 0; }},
      {"num_tokens is 21", [](Chunk& c) { c.num_tokens = 21; }},
      {"cannot sample", [](Chunk& c) { c.num_tokens = 19; }},
      {"number of blocks is 1", [](Chunk& c) { c.new_blocks.pop_back(); }},
      {"number of blocks is 7", [](Chunk& c) { c.new_blocks.resize(7); }},
      {"score_position is 0", [](Chunk& c) { c.score_position = 0; }},
      {"score_position", [](Chunk& c) { c.score_position = INT_MIN; }},
      {"num_scored is 20", [](Chunk& c) { c.num_scored = 20; }},
      {"num_scored is -1", [](Chunk& c) { c.num_scored = -1; }},
      {"number of tokens is 0", [](Chunk& c) { c.start->tokens.clear(); }},
      {"number of tokens is 97", [](Chunk& c) { c.start->tokens.resize(97); }},
      {"length of the new sequences", [](Chunk& c) { c.start->tokens.resize(40000); }},
      {"a token is 300", [](Chunk& c) { c.start->tokens[3] = 300; }},
      {"a token is -1", [](Chunk& c) { c.start->tokens[3] = -1; }},
      {"num_prompt_tokens", [](Chunk& c) { c.start->num_prompt_tokens = 21; }},
      {"choice", [](Chunk& c) { c.start->choice = -1; }},
      {"num_top_prompt_logprobs", [](Chunk& c) { c.start->num_top_prompt_logprobs = 21; }},
      {"num_top_logprobs", [](Chunk& c) { c.start->sampling.num_top_logprobs = -1; }},
      {"min_tokens", [](Chunk& c) { c.start->sampling.min_tokens = -1; }},
      {"a stop token", [](Chunk& c) { c.start->sampling.stop_tokens = {300}; }},
      {"of stop tokens", [](Chunk& c) { c.start->sampling.stop_tokens.resize(129); }},
      {"a biased token", [](Chunk& c) { c.start->sampling.logit_bias = {{300, 1}}; }},
      {"a logit bias", [](Chunk& c) { c.start->sampling.logit_bias = {{3, INFINITY}}; }},
      {"of logit biases", [](Chunk& c) { c.start->sampling.logit_bias.resize(513); }},
      {"temperature", [](Chunk& c) { c.start->sampling.rules.temperature = NAN; }},
      {"top_p", [](Chunk& c) { c.start->sampling.rules.top_p = 2; }},
      {"top_k", [](Chunk& c) { c.start->sampling.rules.top_k = -1; }},
      {"min_p", [](Chunk& c) { c.start->sampling.rules.min_p = -1; }},
      {"repetition_penalty", [](Chunk& c) { c.start->sampling.rules.repetition_penalty = 0; }},
      {"frequency_penalty", [](Chunk& c) { c.start->sampling.rules.frequency_penalty = NAN; }},
      {"presence_penalty", [](Chunk& c) { c.start->sampling.rules.presence_penalty = NAN; }},
  };
  for (const auto& [message, damage] : cases) {
    Chunk chunk = Scoring(FirstChunk(2, Prompt(20), {4, 5}));
    damage(chunk);
    ExpectRefused({chunk}, message);
  }
}

}  // namespace
}  // namespace cistern
