#include "scheduler/engine/request/request_charge.h"

#include <list>
#include <vector>

#include "scheduler/engine/request/request_state.h"
#include "tests/scheduler/engine/step_loop_fixture.h"

namespace cistern {
namespace {

// Each could fill a quarter of the memory.
constexpr RequestSize kLongChat{
    .fixed_bytes = 8 * kKiB, .max_output_bytes = 256 * kKiB, .bytes_per_token = 8};

class RequestChargeTest : public testing::Test {
 protected:
  std::list<RequestCharge> ChargeUntilFull(const RequestSize& size) {
    std::list<RequestCharge> charges;
    while (true) {
      absl::StatusOr<RequestCharge> charge = charger_.ChargeFor(size);
      if (!charge.ok()) {
        EXPECT_THAT(charge, FailsWith("--request-memory"));
        return charges;
      }
      charges.push_back(*std::move(charge));
    }
  }

  RequestMemory memory_{{.request_memory_bytes = kMiB}};
  int num_returns_ = 0;
  RequestCharger charger_{memory_, [this] { ++num_returns_; }};
};

TEST_F(RequestChargeTest, AFullQueueLeavesRoomForEachOfItsRequestsToGrow) {
  std::list<RequestCharge> charges = ChargeUntilFull(kLongChat);
  EXPECT_EQ(charges.size(), 512 * kKiB / (8 * kKiB + 64 * 8));
  for (RequestCharge& charge : charges) {
    ASSERT_TRUE(charge.TryGrow([] {}));
    EXPECT_EQ(charge.token_allowance(), 128);
  }
}

TEST_F(RequestChargeTest, OldAndNewOutputAreBothChargedWhileItMoves) {
  RequestCharge charge = *charger_.ChargeFor(kLongChat);
  const int64_t before = memory_.used_bytes();
  int64_t during = 0;
  ASSERT_TRUE(charge.TryGrow([&] { during = memory_.used_bytes(); }));
  EXPECT_EQ(during - before, 128 * 8);
  EXPECT_EQ(memory_.used_bytes() - before, 64 * 8);
}

TEST_F(RequestChargeTest, RequestsThatAllRunToTheirLimitAllFinish) {
  std::list<RequestCharge> charges = ChargeUntilFull(kLongChat);
  const Charge others =
      *memory_.ChargeResults(memory_.results().total_bytes() - memory_.used_bytes());
  while (!charges.empty()) {
    bool any_grew = false;
    for (RequestCharge& charge : charges) any_grew |= charge.TryGrow([] {});
    ASSERT_TRUE(any_grew) << charges.size() << " wait for each other";
    charges.remove_if([](const RequestCharge& charge) {
      return charge.token_allowance() == RequestCharge::kUnlimited;
    });
  }
  EXPECT_GT(num_returns_, 0);
  EXPECT_EQ(memory_.used_bytes(), others.bytes());
}

TEST_F(RequestChargeTest, ARequestThatNeedsAllTheMemoryStillFits) {
  RequestSize size = kLongChat;
  size.max_output_bytes = kMiB - size.fixed_bytes;
  EXPECT_EQ(charger_.ChargeFor(size).value().token_allowance(), RequestCharge::kUnlimited);
  ++size.max_output_bytes;
  EXPECT_TRUE(absl::IsOutOfRange(charger_.ChargeFor(size).status()));
}

TEST_F(RequestChargeTest, WhatFitsAnEmptyServerIsNeverToldToTryAgain) {
  for (int64_t bytes = kKiB; 2 * bytes <= kMiB; bytes += kKiB) {
    ASSERT_THAT(charger_.ChargeFor({bytes, bytes, 8}), IsOk()) << bytes;
  }
}

class FullMemoryTest : public StepLoopTest {
 protected:
  FullMemoryTest() : StepLoopTest(DeviceKind::kCpu, {.request_memory_bytes = kMiB}) {}

  // Answers each step with the token 'a', until none is sent.
  void RunUntilStill() {
    while (!workers_.steps.empty() || !workers_.releases.empty()) {
      if (!workers_.steps.empty()) {
        StepResult result{.step = workers_.steps.front().step};
        for (const Chunk& chunk : workers_.steps.front().chunks) {
          const int num_logprobs = chunk.sample ? LogprobsPerPosition(kNumTop) : 0;
          result.chunks.push_back({.num_logprobs = num_logprobs});
          result.logprobs.insert(result.logprobs.end(), num_logprobs, {.token = 'a'});
        }
        workers_.steps.pop_front();
        workers_.on_result(result);
        Settle();
      }
      AcknowledgeAll();
    }
  }

  static constexpr int kNumTop = 20;
};

TEST_F(StepLoopTest, WhatAReplyKeepsOfEachTokenIsChargedAsTheOutputGrows) {
  const ValidRequest request = *validator_.Validate(DraftOf("Hi", {.max_tokens = 100, .n = 2}));
  const RequestSize plain = RequestState::SizeOf(request, {});
  const RequestSize keeping = RequestState::SizeOf(request, {.bytes_per_token = 12});
  EXPECT_EQ(keeping.fixed_bytes, plain.fixed_bytes);
  EXPECT_EQ(keeping.bytes_per_token - plain.bytes_per_token, 2 * 12);
  EXPECT_EQ(keeping.max_output_bytes - plain.max_output_bytes, 100 * 2 * 12);
}

TEST_F(FullMemoryTest, ARequestPausesAtItsAllowanceUntilTheReserveComesBack) {
  RequestDraft draft = DraftOf("Hi", {.logprobs = kNumTop});
  draft.stream = false;
  std::optional<Generation> first = *Submit(draft);
  const Generation second = *Submit(draft);
  const Charge others =
      *memory_.ChargeResults(memory_.results().total_bytes() - memory_.used_bytes());

  RunUntilStill();
  EXPECT_EQ(first->ending(), absl::OkStatus());
  EXPECT_EQ(second.ending(), std::nullopt);
  EXPECT_EQ(second.output(0).tokens.size(), 64);
  EXPECT_EQ(second.output(0).tokens.capacity(), 64);

  first.reset();
  Settle();
  RunUntilStill();
  EXPECT_EQ(second.ending(), absl::OkStatus());
  EXPECT_EQ(second.output(0).tokens, std::vector<TokenId>(254, 'a'));
}

}  // namespace
}  // namespace cistern
