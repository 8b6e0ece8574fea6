// The policy's choices. The simulation checks that any choice is safe.
#include "scheduler/core/scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <memory>
#include <utility>
#include <vector>

namespace cistern {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

// Each chunk's position and number of tokens.
using Spans = std::vector<std::pair<int, int>>;

class Harness {
 public:
  Harness(int num_blocks, int token_budget, CacheOptions cache = {})
      : scheduler({.num_blocks = num_blocks,
                   .max_model_len = num_blocks * kBlockSize,
                   .max_num_seqs = 64,
                   .max_num_batched_tokens = token_budget},
                  Epoch(1), cache) {}

  // A prompt that is `token` repeated.
  ChoiceId Add(TokenId token, int num_tokens, Task task) {
    task.prompt.assign(num_tokens, token);
    if (!task.sampling) task.sampling = std::make_shared<SamplingParams>();
    tasks_.push_back(std::move(task));
    scheduler.Add(++last_request_, {&tasks_.back(), 1});
    return {last_request_, 0};
  }

  // Plans and applies a step, and acknowledges the releases that came before it.
  Spans Step() {
    Spans spans = Send();
    if (const std::optional<Release> release = scheduler.TakeRelease())
      scheduler.Acknowledge(*release);
    if (!spans.empty()) Answer();
    return spans;
  }

  // Plans a step, which stays under way until Answer.
  Spans Send() {
    const StepPlan* plan = scheduler.Plan();
    if (plan == nullptr) return {};
    results_.push_back(ResultFor(*plan));
    Spans spans;
    for (const Chunk& chunk : plan->chunks) spans.emplace_back(chunk.position, chunk.num_tokens);
    return spans;
  }

  // Applies the oldest, in which every token sampled is 0. Returns how many sequences it advanced.
  size_t Answer() {
    const size_t count = scheduler.Apply(results_.front()).value().size();
    results_.pop_front();
    return count;
  }

  static StepResult ResultFor(const StepPlan& plan) {
    StepResult result{.step = plan.step};
    for (const Chunk& chunk : plan.chunks) {
      result.chunks.push_back({.num_logprobs = chunk.num_scored + (chunk.sample ? 1 : 0)});
      result.logprobs.resize(result.logprobs.size() + result.chunks.back().num_logprobs);
    }
    return result;
  }

  Scheduler scheduler;

 private:
  std::deque<Task> tasks_;
  std::deque<StepResult> results_;
  RequestId last_request_;
};

TEST(Scheduler, LastRequestIsReleasedWithoutAnotherStep) {
  Harness test(4, 64);
  test.Add(1, 10, {.max_tokens = 1});
  test.Step();

  const Release release = test.scheduler.TakeRelease().value();
  EXPECT_EQ(release.after_step, StepId(1));
  test.scheduler.Acknowledge(release);
  EXPECT_TRUE(test.scheduler.drained());
  EXPECT_EQ(test.scheduler.Plan(), nullptr);
}

TEST(Scheduler, ALongPromptIsChunkedAroundTheStreams) {
  Harness test(16, 32);
  test.Add(1, 4, {.max_tokens = 9});
  test.Add(2, 70, {.max_tokens = 9});
  EXPECT_THAT(test.Step(), ElementsAre(Pair(0, 4), Pair(0, 28)));
  EXPECT_THAT(test.Step(), ElementsAre(Pair(4, 1), Pair(28, 31)));
  EXPECT_THAT(test.Step(), ElementsAre(Pair(5, 1), Pair(59, 11)));
}

TEST(Scheduler, HitsStopOneTokenBeforeTheFirstThatNeedsLogits) {
  Harness test(16, 64);
  test.Add(1, 48, {.max_tokens = 1});
  test.Step();
  test.Add(1, 48, {.max_tokens = 1});
  test.Add(1, 48, {.scoring = Scoring{.start = 17}});
  EXPECT_THAT(test.Step(), ElementsAre(Pair(32, 16), Pair(16, 32)));
  test.Add(1, 48, {.scoring = Scoring{.start = 16}});
  EXPECT_THAT(test.Step(), ElementsAre(Pair(0, 48)));
}

TEST(Scheduler, ChoicesShareTheirPromptEvenWithoutThePrefixCache) {
  Harness test(16, 64, {.keep_idle_blocks = false});
  test.Add(1, 40, {.num_choices = 3, .max_tokens = 5});
  EXPECT_THAT(test.Step(), ElementsAre(Pair(0, 40)));
  test.Add(1, 40, {.max_tokens = 5});
  EXPECT_THAT(test.Step(), ElementsAre(Pair(40, 1), Pair(32, 8), Pair(32, 8), Pair(0, 40)));
  EXPECT_EQ(test.scheduler.blocks().in_use, 2 + 3 + 3);
}

TEST(Scheduler, NothingOvertakesAPromptThatWaitsForRoom) {
  Harness test(4, 128);
  test.Add(1, 20, {.max_tokens = 5});
  test.Add(2, 60, {.max_tokens = 1});
  test.Add(3, 2, {.max_tokens = 1});
  EXPECT_THAT(test.Step(), ElementsAre(Pair(0, 20)));
}

TEST(Scheduler, TheYoungestIsPreemptedAndResumesFromTheCache) {
  Harness test(5, 128);
  const ChoiceId oldest = test.Add(1, 31, {.max_tokens = 30});
  test.Add(2, 32, {.max_tokens = 30});
  EXPECT_THAT(test.Step(), ElementsAre(Pair(0, 31), Pair(0, 32)));
  EXPECT_THAT(test.Step(), ElementsAre(Pair(31, 1), Pair(32, 1)));
  EXPECT_THAT(test.Step(), IsEmpty()) << "the oldest waits for the acknowledgement";
  EXPECT_EQ(test.scheduler.num_preemptions(), 1);
  EXPECT_THAT(test.Step(), ElementsAre(Pair(32, 1)));

  test.scheduler.Finish(oldest);
  test.Step();
  EXPECT_THAT(test.Step(), ElementsAre(Pair(32, 2)));
}

TEST(Scheduler, APausedSequenceIsPreemptedBeforeAYoungerOne) {
  Harness test(5, 128);
  const ChoiceId paused = test.Add(1, 5, {.max_tokens = 30});
  test.Add(2, 5, {.max_tokens = 60});
  test.Add(3, 5, {.max_tokens = 60});
  test.Step();
  test.scheduler.SetPaused(paused, true);
  while (test.scheduler.num_preemptions() == 0) test.Step();
  EXPECT_THAT(test.Step(), ElementsAre(Pair(32, 1)));
  EXPECT_EQ(test.scheduler.CountRunningRequests(), 2);
}

TEST(Scheduler, AStepCarriesABoundedNumberOfTokensHoweverManyAreCached) {
  Harness test(1024, 4096);
  test.Add(1, 4001, {.num_choices = 20, .max_tokens = 5});
  test.Step();
  EXPECT_EQ(test.Step().size(), 1 + 32768 / 4001);
}

TEST(Scheduler, OneStepIsSentAheadAndNonePastTheLastToken) {
  Harness test(4, 64);
  test.Add(1, 10, {.max_tokens = 3});
  EXPECT_THAT(test.Send(), ElementsAre(Pair(0, 10)));
  EXPECT_THAT(test.Send(), ElementsAre(Pair(10, 1)));
  EXPECT_THAT(test.Send(), IsEmpty());
  test.Answer();
  EXPECT_THAT(test.Send(), ElementsAre(Pair(11, 1)));
  test.Answer();
  EXPECT_THAT(test.Send(), IsEmpty());
}

TEST(Scheduler, ATokenComputedPastAStopIsNeitherReportedNorCached) {
  Harness test(4, 64);
  const auto stops = std::make_shared<SamplingParams>(SamplingParams{.stop_tokens = {0}});
  test.Add(1, 15, {.sampling = stops, .max_tokens = 9});
  test.Send();
  EXPECT_THAT(test.Send(), ElementsAre(Pair(15, 1))) << "this one fills the block";
  EXPECT_EQ(test.Answer(), 1);

  const Release release = test.scheduler.TakeRelease().value();
  EXPECT_EQ(release.after_step, StepId(2));
  EXPECT_EQ(test.Answer(), 0);
  test.scheduler.Acknowledge(release);
  EXPECT_EQ(test.scheduler.blocks().free, 4);
  EXPECT_TRUE(test.scheduler.drained());
}

TEST(Scheduler, APromptWaitsForTheBlocksThatAStepUnderWayIsFilling) {
  Harness test(16, 64);
  test.Add(1, 40, {.max_tokens = 1});
  test.Send();
  test.Add(2, 40, {.max_tokens = 1});
  test.Add(1, 40, {.max_tokens = 1});
  EXPECT_THAT(test.Send(), ElementsAre(Pair(0, 40)));
  test.Answer();
  EXPECT_THAT(test.Send(), ElementsAre(Pair(32, 8)));
}

TEST(Scheduler, NothingIsPreemptedBehindAStepThatMayFreeRoom) {
  Harness test(3, 64);
  test.Add(1, 16, {.max_tokens = 9});
  test.Add(2, 16, {.max_tokens = 9});
  EXPECT_THAT(test.Send(), ElementsAre(Pair(0, 16), Pair(0, 16)));
  EXPECT_THAT(test.Send(), IsEmpty());
  EXPECT_EQ(test.scheduler.num_preemptions(), 0);
}

TEST(Scheduler, AResultThatDoesNotAnswerThePlanChangesNothing) {
  Harness test(4, 64);
  test.Add(1, 10, {.max_tokens = 1});
  const StepResult right = Harness::ResultFor(*test.scheduler.Plan());
  StepResult cut = right;
  cut.logprobs.clear();
  EXPECT_FALSE(test.scheduler.Apply(cut).ok());
  EXPECT_TRUE(test.scheduler.Apply(right).ok());
  EXPECT_FALSE(test.scheduler.Apply(right).ok());
}

}  // namespace
}  // namespace cistern
