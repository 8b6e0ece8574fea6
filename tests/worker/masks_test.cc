// How a step gets its masks, and what it does when they are wrong or never come.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <utility>
#include <vector>

#include "tests/kernels/test_masks.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/test_worker.h"

namespace cistern {
namespace {

using ::testing::Optional;

constexpr int kVocabSize = 300;

TokenMask Only(TokenId token) { return MaskOf({token}, kVocabSize); }

class MasksTest : public ::testing::Test {
 protected:
  absl::Status Put(uint64_t step, std::vector<TokenMask> masks) {
    return worker_->PutMasks({worker_.epoch(), StepId(step), std::move(masks)});
  }

  // Returns once the step has begun, and has had time to reach its wait.
  std::future<absl::StatusOr<StepResult>> BeginWithoutMasks(std::vector<Chunk> chunks) {
    const auto begun = std::make_shared<std::promise<void>>();
    std::future<void> has_begun = begun->get_future();
    worker_.DuringSteps([begun] { begun->set_value(); });
    auto step = std::async(std::launch::async, &TestWorker::Step, &worker_, std::move(chunks));
    has_begun.wait();
    EXPECT_EQ(step.wait_for(std::chrono::milliseconds(30)), std::future_status::timeout);
    return step;
  }

  TestWorker worker_{MakeCheckpoint(), kMaskedCapacity};
};

TEST_F(MasksTest, ForcedTokensGetTheLogprobsThatScoringGivesThem) {
  const std::vector<TokenId> forced = {299, 0, 41};
  std::vector<TokenLogprob> sampled;
  for (int i = 0; i < std::ssize(forced); ++i) {
    ASSERT_THAT(Put(i + 1, {Only(forced[i])}), IsOk());
    const Chunk chunk = i == 0 ? FirstChunk(1, Prompt(5), {0}) : NextChunk(1, 4 + i);
    sampled.push_back(worker_.Step({Masked(chunk)}).value().logprobs.at(0));
  }
  std::vector<TokenId> tokens = Prompt(5);
  tokens.insert(tokens.end(), forced.begin(), forced.end());
  const StepResult scored = worker_.Step({Scoring(FirstChunk(2, tokens, {1}))}).value();
  EXPECT_EQ(sampled, std::vector(scored.logprobs.begin() + 4, scored.logprobs.begin() + 7));
}

TEST_F(MasksTest, EachMaskGoesToItsOwnChunkAndANullOneAllowsAll) {
  std::vector chunks = {FirstChunk(1, Prompt(5), {0}), FirstChunk(2, Prompt(6, 1), {1}),
                        FirstChunk(3, Prompt(7, 2), {2})};
  const StepResult unmasked = worker_.Step(chunks).value();
  worker_.StartNextEpoch();
  chunks[1].masked = chunks[2].masked = true;
  const TokenId other = (unmasked.logprobs[2].token + 1) % kVocabSize;
  ASSERT_THAT(Put(1, {nullptr, Only(other)}), IsOk());
  const StepResult masked = worker_.Step(chunks).value();
  EXPECT_EQ(masked.logprobs[0], unmasked.logprobs[0]);
  EXPECT_EQ(masked.logprobs[1], unmasked.logprobs[1]);
  EXPECT_EQ(masked.logprobs[2].token, other);
}

TEST_F(MasksTest, StepThatWaitsHoldsUpNeitherStateNorOtherReleases) {
  ASSERT_THAT(worker_.Step({FirstChunk(1, Prompt(5), {0})}), IsOk());
  auto step = BeginWithoutMasks({Masked(FirstChunk(2, Prompt(5), {1}))});
  EXPECT_THAT(*worker_.Release(1, {1}), Optional(IsOk()));
  EXPECT_EQ(worker_->GetState().num_sequences, 1);
  EXPECT_THAT(Put(2, {Only(7)}), IsOk());
  EXPECT_EQ(step.get().value().logprobs.at(0).token, 7);
}

TEST_F(MasksTest, EveryEndOfTheEpochWakesAStepThatWaits) {
  for (const std::function<void()>& end : std::vector<std::function<void()>>{
           [&] { worker_->EndEpoch(worker_.epoch()); }, [&] { worker_->ForgetEpochs(); },
           [&] { worker_->Unload(); },
           [&] { worker_->EndMasks(worker_.epoch(), absl::CancelledError("it has ended")); }}) {
    auto step = BeginWithoutMasks({Masked(FirstChunk(1, Prompt(5), {0}))});
    end();
    EXPECT_THAT(step.get(), FailsWith("has ended"));
    EXPECT_EQ(worker_->GetState().num_sequences, 0);
    worker_.StartNextEpoch();
  }
}

TEST_F(MasksTest, NothingOfAnOldEpochReachesTheNext) {
  const Epoch old = worker_.epoch();
  ASSERT_THAT(Put(1, {Only(7)}), IsOk());
  EXPECT_THAT(Put(2, {Only(7)}), FailsWith("before step 1 had used its own"));
  worker_.StartNextEpoch();
  worker_->EndMasks(old, absl::CancelledError());
  EXPECT_THAT(worker_->PutMasks({old, StepId(1), {Only(7)}}), FailsWith("for epoch 1, not 2"));
  ASSERT_THAT(Put(1, {Only(8)}), IsOk());
  EXPECT_EQ(worker_.Step({Masked(FirstChunk(1, Prompt(5), {0}))}).value().logprobs.at(0).token, 8);
}

TEST_F(MasksTest, MasksThatDoNotFitThePlanEndTheEpoch) {
  const auto expect_refused = [&](uint64_t step, std::vector<TokenMask> masks, const char* cause) {
    ASSERT_THAT(Put(step, std::move(masks)), IsOk());
    EXPECT_THAT(worker_.Step({Masked(FirstChunk(1, Prompt(5), {0}))}), FailsWith(cause));
    EXPECT_THAT(worker_.Step({}), FailsWith("has ended"));
    worker_.StartNextEpoch();
  };
  expect_refused(2, {Only(7)}, "the masks are for step 2");
  expect_refused(1, {}, "0 masks for 1 masked chunks");
  expect_refused(1, {Only(7), nullptr}, "2 masks for 1 masked chunks");
  expect_refused(1, {MaskOf({7}, 288)}, "a mask has 9 words, not 10");
  expect_refused(1, {MaskOf({7}, 321)}, "a mask has 11 words, not 10");
  expect_refused(1, {MaskOf({}, kVocabSize)}, "a mask allows no token");
}

TEST_F(MasksTest, ChunkThatCannotBeMaskedIsRefusedWithoutWaiting) {
  Chunk chunk = Masked(FirstChunk(1, Prompt(5), {0}));
  EXPECT_THAT(TestWorker().Step({chunk}), FailsWith("the capacity takes no masks"));
  chunk.sample = false;
  EXPECT_THAT(worker_.Step({chunk}), FailsWith("is masked, but samples nothing"));
}

}  // namespace
}  // namespace cistern
