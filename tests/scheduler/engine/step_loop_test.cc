#include "scheduler/engine/step_loop.h"

#include <string>
#include <vector>

#include "scheduler/engine/request/request_state.h"
#include "scheduler/engine/workers/step_agreement.h"
#include "tests/scheduler/engine/step_loop_fixture.h"

namespace cistern {
namespace {

TEST_F(StepLoopTest, LastRequestIsReleasedWithoutAnotherStep) {
  Generation generation = *Submit(DraftOf("Hi"));
  Sample("ok\n");
  EXPECT_EQ(ReadAll(generation), "ok");
  EXPECT_EQ(generation.ending(), absl::OkStatus());

  ASSERT_EQ(workers_.releases.size(), 1);
  EXPECT_EQ(workers_.releases.front().first.after_step, StepId(4));
  EXPECT_EQ(Settle().blocks.releasing, 1);
  Sample("x");  // It was sent before the ending was known.
  AcknowledgeAll();
  EXPECT_EQ(Settle().blocks.free, 16);
  EXPECT_TRUE(workers_.steps.empty());
}

TEST_F(StepLoopTest, ACancelIsReleasedWhileItsStepStillRuns) {
  EXPECT_THAT(Submit(DraftOf("Hi")), IsOk());
  Settle();
  ASSERT_EQ(workers_.releases.size(), 1);
  EXPECT_EQ(workers_.releases.front().first.after_step, StepId(2));
  EXPECT_EQ(memory_.used_bytes(), 0);
  Sample("xy");
  EXPECT_TRUE(workers_.steps.empty());
}

TEST_F(StepLoopTest, AReaderThatIsCutOffCountsAsStalled) {
  Submit(DraftOf("Hi"))->Cancel(absl::DeadlineExceededError("unread"));
  Settle();
  EXPECT_THAT(metrics_.Scrape(), testing::ContainsRegex("reason=\"stalled\"[^ ]* 1\n"));
}

TEST_F(StepLoopTest, AReleaseThatTheConnectionDropsIsSentAgain) {
  const Generation generation = *Submit(DraftOf("Hi"));
  Sample("\n");
  std::exchange(workers_.releases, {}).front().second(absl::UnavailableError("no stream ids"));
  EXPECT_EQ(Settle().blocks.releasing, 1);
  AcknowledgeAll();
  EXPECT_EQ(Settle().blocks.free, 16);
  EXPECT_THAT(workers_.causes, testing::IsEmpty());
}

TEST_F(StepLoopTest, AReleaseThatIsNeverAnsweredIsSettledByANewEpoch) {
  const Generation generation = *Submit(DraftOf("Hi"));
  Sample("\n");
  for (int tries = 0; tries < 6; ++tries) {
    ASSERT_EQ(workers_.releases.size(), 1);
    std::exchange(workers_.releases, {}).front().second(absl::DeadlineExceededError("lost"));
    Settle();
  }
  EXPECT_THAT(workers_.causes, testing::ElementsAre(FailsWith("FinishAndRelease: lost")));
  EXPECT_EQ(Settle().blocks.free, 16);
}

TEST_F(StepLoopTest, AStopStringEndsTheSequenceAndIsNotSent) {
  Generation generation = *Submit(DraftOf("Hi", {.stop = {"END"}}));
  Sample("aEN");
  EXPECT_EQ(ReadAll(generation), "a");
  Sample("Dx");
  const EventsRead last = ReadEvents(generation.reader(0), generation.Next().value());
  EXPECT_EQ(last.text, "");
  EXPECT_EQ(last.finish.value().stop_string, "END");
  EXPECT_EQ(last.finish.value().num_generated_tokens, 4);
  EXPECT_TRUE(workers_.steps.empty());
}

TEST_F(StepLoopTest, AnUnreadStreamPausesAndResumesWithoutAGap) {
  Generation generation = *Submit(DraftOf("Hi"));
  const std::string window(kStreamWindowTokens, 'x');
  Sample(window);
  EXPECT_TRUE(workers_.steps.empty());
  EXPECT_EQ(ReadAll(generation), window);
  Settle();
  Sample("y");
  EXPECT_EQ(ReadAll(generation), "y");
}

TEST_F(StepLoopTest, ATokenThatArrivesAfterThePauseDoesNotHideTheResume) {
  Generation generation = *Submit(DraftOf("Hi"));
  Sample(std::string(kStreamWindowTokens - 1, 'x'));
  EXPECT_TRUE(generation.Next());
  Sample("x");
  EXPECT_TRUE(workers_.steps.empty());
  ReadAll(generation);
  Settle();
  EXPECT_FALSE(workers_.steps.empty());
}

TEST_F(StepLoopTest, AFullQueueRefusesAndKeepsNothing) {
  const Generation running = *Submit(DraftOf("a"));
  const Generation first = *Submit(DraftOf("b"));
  const Generation second = *Submit(DraftOf("c"));
  const int64_t used_bytes = memory_.used_bytes();
  EXPECT_TRUE(absl::IsResourceExhausted(Submit(DraftOf("d")).status()));
  EXPECT_EQ(memory_.used_bytes(), used_bytes);

  Sample("x");
  EXPECT_THAT(Submit(DraftOf("d")), IsOk());
}

TEST_F(StepLoopTest, SleepWaitsForAcceptedRequestsAndTheirRelease) {
  Generation generation = *Submit(DraftOf("Hi"));
  absl::StatusOr<int64_t> freed_bytes;
  Sleep([&](absl::StatusOr<int64_t> reply) { freed_bytes = std::move(reply); });
  EXPECT_EQ(Settle().state, ServerState::kDraining);
  EXPECT_TRUE(absl::IsUnavailable(Submit(DraftOf("late")).status()));

  Sample("ok\nx");
  EXPECT_EQ(workers_.sleep, nullptr);
  AcknowledgeAll();
  workers_.sleep(1234);
  EXPECT_EQ(Settle().state, ServerState::kAsleep);
  EXPECT_EQ(freed_bytes.value_or(0), 1234);
  EXPECT_EQ(ReadAll(generation), "ok");
}

TEST_F(StepLoopTest, AWakeCallsOffEverySleepThatWaits) {
  const Generation generation = *Submit(DraftOf("Hi"));
  std::vector<absl::StatusCode> codes;
  const auto keep = [&](const absl::StatusOr<int64_t>& reply) {
    codes.push_back(reply.status().code());
  };
  for (int i = 0; i < 64; ++i) Sleep(keep);  // As many as may wait.
  loop_.Wake(keep);
  EXPECT_EQ(Settle().state, ServerState::kServing);
  std::vector expected(64, absl::StatusCode::kAborted);
  expected.push_back(absl::StatusCode::kOk);
  EXPECT_EQ(codes, expected);

  Sample("\nx");
  AcknowledgeAll();
  EXPECT_EQ(workers_.sleep, nullptr);
}

TEST_F(StepLoopTest, ASleepWaitsUntilTheLastOfItsCallersLeaves) {
  const Generation generation = *Submit(DraftOf("Hi"));
  int num_replies = 0;
  for (int i = 0; i < 2; ++i) Sleep([&](const absl::StatusOr<int64_t>&) { ++num_replies; });
  holds_.front().reset();
  EXPECT_EQ(Settle().state, ServerState::kDraining);
  holds_.back().reset();
  EXPECT_EQ(Settle().state, ServerState::kServing);
  EXPECT_EQ(num_replies, 2);
}

TEST_F(StepLoopTest, ASleepThatWaitsForARecoveryIsCalledOffToo) {
  Crash();
  Sleep([](const absl::StatusOr<int64_t>&) {});
  EXPECT_EQ(Settle().state, ServerState::kDraining);
  holds_.clear();
  EXPECT_EQ(Settle().state, ServerState::kRecovering);
}

TEST_F(StepLoopTest, ASleepThatTheWorkersHaveBegunGoesOnWithoutItsCaller) {
  Sleep([](const absl::StatusOr<int64_t>&) {});
  Settle();
  holds_.clear();
  EXPECT_EQ(Settle().state, ServerState::kDraining);
  workers_.sleep(1);
  EXPECT_EQ(Settle().state, ServerState::kAsleep);
}

TEST_F(StepLoopTest, CallingOffASleepDoesNotUndoRefusingRequests) {
  const Generation generation = *Submit(DraftOf("Hi"));
  Sleep([](const absl::StatusOr<int64_t>&) {});
  Settle();
  loop_.RefuseRequests();
  holds_.clear();
  Settle();
  EXPECT_THAT(Submit(DraftOf("late")), FailsWith("draining"));
}

TEST_F(StepLoopTest, AFailedWakeStaysAsleepAndCanBeTriedAgain) {
  absl::StatusOr<int64_t> last_reply;
  const auto keep = [&](absl::StatusOr<int64_t> reply) { last_reply = std::move(reply); };
  Sleep(keep);
  loop_.Wake(keep);
  Settle();
  workers_.sleep(1);
  Settle();
  workers_.wake(absl::ResourceExhaustedError("no room"));
  EXPECT_EQ(Settle().state, ServerState::kAsleep);
  EXPECT_THAT(last_reply, FailsWith("no room"));
  workers_.sleep(1);  // The ranks that did wake go back to sleep.

  loop_.Wake(keep);
  Settle();
  workers_.wake(1);
  EXPECT_EQ(Settle().state, ServerState::kServing);
}

TEST_F(StepLoopTest, WakeIsNotTriedWhenTheSystemLacksTheRoom) {
  absl::StatusOr<int64_t> woken;
  headroom_bytes_ = 999;
  Sleep([](const absl::StatusOr<int64_t>&) {});
  loop_.Wake([&](absl::StatusOr<int64_t> reply) { woken = std::move(reply); });
  Settle();
  workers_.sleep(1000);
  Settle();
  EXPECT_EQ(Settle().state, ServerState::kAsleep);
  EXPECT_THAT(woken, FailsWith("waking takes 1000 bytes, and the system has 999 left"));
  EXPECT_EQ(workers_.wake, nullptr);
}

class GpuStepLoopTest : public StepLoopTest {
 protected:
  GpuStepLoopTest() : StepLoopTest(DeviceKind::kCuda) {}
};

TEST_F(GpuStepLoopTest, WakeNeedsNoRoomOnTheHost) {
  headroom_bytes_ = 999;
  Sleep([](const absl::StatusOr<int64_t>&) {});
  loop_.Wake([](const absl::StatusOr<int64_t>&) {});
  Settle();
  workers_.sleep(1000);
  Settle();
  ASSERT_NE(workers_.wake, nullptr);
  workers_.wake(1000);
  EXPECT_EQ(Settle().state, ServerState::kServing);
}

TEST_F(GpuStepLoopTest, WorkersThatDieAsleepAreRestartedOnlyToWake) {
  FallAsleep(1000);
  Crash();
  EXPECT_EQ(workers_.on_begun, nullptr);
  loop_.Wake([](const absl::StatusOr<int64_t>&) {});
  BringWorkersUp();
  workers_.wake(0);
  EXPECT_EQ(Settle().state, ServerState::kServing);
}

TEST_F(StepLoopTest, WorkersThatDieAsleepAreRestartedWhenThereIsRoomAndSleepAgain) {
  FallAsleep(1000);
  headroom_bytes_ = 999;
  Crash();
  EXPECT_EQ(workers_.on_begun, nullptr);
  loop_.GetStatus([this](const absl::StatusOr<ServerStatus>&) { headroom_bytes_ = 1000; });
  Settle();
  BringWorkersUp();
  EXPECT_NE(workers_.sleep, nullptr);
  EXPECT_EQ(Settle().state, ServerState::kAsleep);
}

TEST_F(StepLoopTest, ASleepThatACrashInterruptsIsSentAgain) {
  absl::StatusOr<int64_t> freed_bytes;
  Sleep([&](absl::StatusOr<int64_t> reply) { freed_bytes = std::move(reply); });
  Settle();
  std::exchange(workers_.sleep, nullptr)(absl::UnavailableError("gone"));
  BringWorkersUp();
  workers_.sleep(7);
  EXPECT_EQ(Settle().state, ServerState::kAsleep);
  EXPECT_EQ(freed_bytes.value_or(0), 7);
}

TEST_F(StepLoopTest, AStreamGoesOnAfterACrashAndNewRequestsWait) {
  Generation generation = *Submit(DraftOf("Hi"));
  Sample("a");
  Crash();
  Generation late = *Submit(DraftOf("late"));
  EXPECT_EQ(Settle().state, ServerState::kRecovering);
  EXPECT_EQ(Settle().num_requests_waiting, 2);
  EXPECT_TRUE(workers_.steps.empty());

  BringWorkersUp();
  const StepPlan& step = workers_.steps.at(0);
  EXPECT_EQ(step.epoch, Epoch(2));
  EXPECT_EQ(step.step, StepId(1));
  EXPECT_THAT(step.chunks.at(0).start.value().tokens, testing::ElementsAre('H', 'i', 'a'));
  Sample("b\n");
  EXPECT_EQ(ReadAll(generation), "ab");
  EXPECT_EQ(ReadAll(late), "b");
  EXPECT_EQ(Settle().state, ServerState::kServing);
}

TEST_F(StepLoopTest, RepliesFromAnOldEpochChangeNothing) {
  Generation generation = *Submit(DraftOf("Hi"));
  const WorkerGroup::Reply<StepResult> old_on_result = workers_.on_result;
  Crash();
  BringWorkersUp();
  old_on_result(StepResult{StepId(1), {{.num_logprobs = 1}}, {{.token = 'x'}}});
  old_on_result(absl::UnavailableError("gone"));
  EXPECT_EQ(Settle().state, ServerState::kServing);
  Sample("y");
  EXPECT_EQ(ReadAll(generation), "y");
}

TEST_F(StepLoopTest, ARequestThatKeepsCrashingTheWorkersFailsAlone) {
  Generation innocent = *Submit(DraftOf("Hi"));
  const Generation guilty = *Submit(DraftOf("Boom"));
  Sample("a");
  for (int crashes = 0; crashes < 2; ++crashes) {
    EXPECT_EQ(workers_.steps.back().chunks.size(), 2);
    Crash();
    BringWorkersUp();
  }
  Sample("bcde");  // The older is tried first, and cleared.
  for (int crashes = 0; crashes < 3; ++crashes) {
    ASSERT_EQ(workers_.steps.at(0).chunks.size(), 1);
    EXPECT_EQ(workers_.steps.at(0).chunks[0].start.value().tokens.front(), 'B');
    Crash();
    BringWorkersUp();
  }
  EXPECT_THAT(guilty.ending().value(), FailsWith("even alone: gone"));
  Sample("\n");
  EXPECT_EQ(ReadAll(innocent), "abcde");
  EXPECT_EQ(innocent.ending(), absl::OkStatus());
}

TEST_F(StepLoopTest, CrashesFarApartDoNotAddUpAgainstARequest) {
  Generation generation = *Submit(DraftOf("Hi"));
  for (int crashes = 0; crashes < 10; ++crashes) {
    Sample("abcd");
    Crash();
    BringWorkersUp();
  }
  Sample("\n");
  EXPECT_EQ(ReadAll(generation).size(), 40);
  EXPECT_EQ(generation.ending(), absl::OkStatus());
}

TEST_F(StepLoopTest, ARecoveryThatFailsEndsEveryRequestAfterItsOutput) {
  Generation generation = *Submit(DraftOf("Hi"));
  Sample("a");
  Crash();
  workers_.on_begun(absl::InternalError("gave up"));
  Settle();
  EXPECT_THAT(failure_, FailsWith("gave up"));
  EXPECT_EQ(generation.ending(), std::nullopt);
  EXPECT_EQ(ReadAll(generation), "a");
  EXPECT_EQ(generation.ending(), failure_);
}

TEST_F(StepLoopTest, StoppingEndsRequestsAndAnswersLaterCalls) {
  const Generation generation = *Submit(DraftOf("Hi"));
  loop_.Stop();
  EXPECT_THAT(generation.ending().value(), FailsWith("shutting down"));
  absl::StatusOr<Flushed> flushed = Flushed();
  loop_.FlushCache([&](absl::StatusOr<Flushed> reply) { flushed = std::move(reply); });
  EXPECT_TRUE(absl::IsUnavailable(flushed.status()));
}

TEST_F(StepLoopTest, AWakeThatWasUnderWayDoesNotUndoRefusingRequests) {
  FallAsleep(1);
  loop_.Wake([](const absl::StatusOr<int64_t>&) {});
  Settle();
  loop_.RefuseRequests();
  workers_.wake(1);
  EXPECT_EQ(Settle().state, ServerState::kDraining);
  EXPECT_THAT(Submit(DraftOf("late")), FailsWith("draining"));
}

TEST(StepAgreement, RanksMustGiveTheSameTokensWhereTheLogitsAreFinite) {
  const StepResult first{StepId(1), {{false, 1}, {true, 2}}, {{1, -1}, {2, -2}, {3, -3}}};
  const auto agrees_after = [&](void (*change)(StepResult&)) {
    StepResult second = first;
    change(second);
    return Agree(first, second);
  };
  EXPECT_TRUE(agrees_after([](StepResult& result) { result.logprobs[0].token = 9; }));
  EXPECT_TRUE(agrees_after([](StepResult& result) { result.logprobs[1].logprob = -2.000001F; }));
  EXPECT_FALSE(agrees_after([](StepResult& result) { result.logprobs[2].token = 9; }));
  EXPECT_FALSE(agrees_after([](StepResult& result) { result.chunks[0].finite = true; }));
  EXPECT_FALSE(agrees_after([](StepResult& result) { result.logprobs.pop_back(); }));
  EXPECT_FALSE(agrees_after([](StepResult& result) { ++result.step; }));
}

}  // namespace
}  // namespace cistern
