#include "scheduler/engine/request/byte_budget.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "scheduler/engine/request/request_memory.h"
#include "scheduler/engine/request/upload_pace.h"

namespace cistern {
namespace {

using testing::ElementsAre;

TEST(ByteBudget, WaitersAreServedInOrderAsChargesShrink) {
  ByteBudget budget(10);
  Charge first = budget.TryCharge(10).value();
  std::vector<Charge> granted;
  const auto keep = [&](Charge charge) { granted.push_back(std::move(charge)); };
  const ChargeWaiter large = budget.ChargeWhenFree(6, keep);
  const ChargeWaiter small = budget.ChargeWhenFree(1, keep);

  first.ShrinkTo(5);
  EXPECT_TRUE(granted.empty());
  first.ShrinkTo(3);
  EXPECT_THAT(granted, ElementsAre(testing::Property(&Charge::bytes, 6),
                                   testing::Property(&Charge::bytes, 1)));
  EXPECT_FALSE(budget.TryCharge(1));
}

TEST(ByteBudget, AWaiterThatLeavesUnblocksThoseBehindIt) {
  ByteBudget budget(10);
  Charge first = budget.TryCharge(10).value();
  std::vector<int64_t> granted;
  const auto note = [&](const Charge& charge) { granted.push_back(charge.bytes()); };
  ChargeWaiter large = budget.ChargeWhenFree(6, note);
  const ChargeWaiter small = budget.ChargeWhenFree(1, note);
  first.ShrinkTo(9);

  large = ChargeWaiter();
  EXPECT_THAT(granted, ElementsAre(1));
}

TEST(ByteBudget, OnlySmallChargesOvertakeAndOnlyWhileTheyLeaveRoomForTheHead) {
  ByteBudget budget(10, {.small_bytes = 1});
  std::vector<Charge> granted;
  std::vector<ChargeWaiter> waiters;
  const auto ask = [&](int64_t bytes) {
    const size_t before = granted.size();
    waiters.push_back(
        budget.ChargeWhenFree(bytes, [&](Charge charge) { granted.push_back(std::move(charge)); }));
    return granted.size() > before;
  };
  Charge first = budget.TryCharge(3).value();
  EXPECT_THAT((std::vector{ask(8), ask(2), ask(1), ask(1), ask(1)}),
              ElementsAre(false, false, true, true, false));
  first = Charge();
  EXPECT_EQ(granted.back().bytes(), 8);
  waiters.clear();
}

TEST(ByteBudget, AHundredThousandWaitersThatDropTheirChargesDoNotDeepenTheStack) {
  ByteBudget budget(1);
  Charge first = budget.TryCharge(1).value();
  int num_granted = 0;
  std::vector<ChargeWaiter> waiters(100'000);
  for (ChargeWaiter& waiter : waiters) {
    waiter = budget.ChargeWhenFree(1, [&](const Charge&) { ++num_granted; });
  }
  first = Charge();
  EXPECT_EQ(num_granted, 100'000);
  EXPECT_EQ(budget.used_bytes(), 0);
}

// Asks for room for bodies, and keeps all that it is given.
class Bodies : public testing::Test {
 protected:
  void Ask(int64_t bytes, int count = 1) {
    for (int index = 0; index < count; ++index) {
      waiters_.push_back(memory_.bodies().ChargeWhenFree(
          bytes, [this](Charge charge) { granted_.push_back(std::move(charge)); }));
    }
  }

  RequestMemory memory_{ServingLimits()};
  std::vector<Charge> granted_;
  std::vector<ChargeWaiter> waiters_;
};

TEST_F(Bodies, NoNumberOfLargerOnesKeepsASmallerClassWaiting) {
  Ask(kMiB, 20);
  EXPECT_EQ(granted_.size(), 12);
  Ask(kSmallBodyBytes, 100);
  EXPECT_EQ(granted_.back().bytes(), kSmallBodyBytes);
  Ask(kFirstBodyBytes);
  EXPECT_EQ(granted_.back().bytes(), kFirstBodyBytes);
}

TEST_F(Bodies, TheSmallestWaiterGoesFirst) {
  Ask(kSmallBodyBytes, 300);
  Ask(5000);
  Charge freed = std::move(granted_.front());
  freed = Charge();
  EXPECT_EQ(granted_.back().bytes(), 5000);
}

TEST_F(Bodies, ASlowSenderGivesWayOnlyToAWaiterThatNeedsItsRoom) {
  using std::chrono::seconds;
  const UploadPace::Clock::time_point start;
  UploadPace large(4 * kMiB, start);
  const UploadPace small(kSmallBodyBytes, start);
  Ask(4 * kMiB, 3);
  Ask(kSmallBodyBytes);
  large.OnBytes(4 * kMiB - 1, start);
  EXPECT_FALSE(large.ShouldGiveWay(memory_.bodies(), start + seconds(20)));

  Ask(4 * kMiB);
  EXPECT_FALSE(large.ShouldGiveWay(memory_.bodies(), start + seconds(1)));
  EXPECT_TRUE(large.ShouldGiveWay(memory_.bodies(), start + seconds(3)));
  EXPECT_FALSE(small.ShouldGiveWay(memory_.bodies(), start + seconds(3)));
}

TEST(RequestMemory, ARefusalIsRetryableOnlyIfTheRequestCouldEverFit) {
  RequestMemory memory({.request_memory_bytes = 100});
  const absl::StatusOr<Charge> held = memory.ChargeResults(60);
  EXPECT_TRUE(absl::IsResourceExhausted(memory.ChargeResults(100).status()));
  EXPECT_TRUE(absl::IsOutOfRange(memory.ChargeResults(101).status()));
  EXPECT_EQ(memory.used_bytes(), 60);
}

}  // namespace
}  // namespace cistern
