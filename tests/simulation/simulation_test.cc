#include "tests/simulation/simulation.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <set>
#include <string>

namespace cistern::simulation {
namespace {

using testing::Contains;

constexpr int kNumSeeds = 500;
constexpr int kStepsPerSeed = 2000;

// A broken invariant aborts, which leaves no other way to say which seed it was.
std::string& ReplayHint() {
  static std::string hint;
  return hint;
}

void PrintReplayHint(int /*signal*/) {
  std::ignore = write(STDERR_FILENO, ReplayHint().data(), ReplayHint().size());
}

TEST(Simulation, AMillionStepsKeepEveryInvariantAndEndDrained) {
  std::signal(SIGABRT, PrintReplayHint);
  const char* replay = std::getenv("CISTERN_SIMULATION_SEED");
  const uint64_t first = replay != nullptr ? std::stoull(replay) : 1;
  const uint64_t last = replay != nullptr ? first : kNumSeeds;

  Outcome sum;
  for (uint64_t seed = first; seed <= last; ++seed) {
    ReplayHint() = "Replay with CISTERN_SIMULATION_SEED=" + std::to_string(seed) + "\n";
    const Outcome outcome = Simulate(seed, kStepsPerSeed);
    ASSERT_EQ(outcome.violation, "") << "after step " << outcome.num_steps << ". " << ReplayHint();
    sum.num_steps += outcome.num_steps;
    sum.num_steps_sent_ahead += outcome.num_steps_sent_ahead;
    sum.num_discarded_chunks += outcome.num_discarded_chunks;
    sum.num_completed += outcome.num_completed;
    sum.num_preemptions += outcome.num_preemptions;
    sum.num_cached_tokens += outcome.num_cached_tokens;
    sum.num_repeated_releases += outcome.num_repeated_releases;
    sum.num_lost_messages += outcome.num_lost_messages;
    sum.num_masks += outcome.num_masks;
    sum.num_late_masks += outcome.num_late_masks;
    sum.num_crashes += outcome.num_crashes;
    sum.num_convictions += outcome.num_convictions;
  }
  std::cout << sum.num_steps << " steps, " << sum.num_steps_sent_ahead << " of them sent ahead, "
            << sum.num_discarded_chunks << " chunks discarded, " << sum.num_completed
            << " sequences completed, " << sum.num_preemptions << " preemptions, "
            << sum.num_cached_tokens << " cached tokens, " << sum.num_repeated_releases
            << " repeated releases, " << sum.num_lost_messages << " lost messages, "
            << sum.num_masks << " masks, " << sum.num_late_masks << " of them late, "
            << sum.num_crashes << " crashes, " << sum.num_convictions
            << " requests failed for them\n";
  if (replay != nullptr) return;
  EXPECT_GE(sum.num_steps, 1'000'000);
  EXPECT_GT(sum.num_steps_sent_ahead, 500'000);
  EXPECT_GT(sum.num_discarded_chunks, 10'000);
  EXPECT_GT(sum.num_completed, 10'000);
  EXPECT_GT(sum.num_preemptions, 1'000);
  EXPECT_GT(sum.num_cached_tokens, 100'000);
  EXPECT_GT(sum.num_repeated_releases, 1'000);
  EXPECT_GT(sum.num_lost_messages, 1'000);
  EXPECT_GT(sum.num_masks, 100'000);
  EXPECT_GT(sum.num_late_masks, 1'000);
  EXPECT_GT(sum.num_crashes, 1'000);
  EXPECT_GT(sum.num_convictions, 100);
}

TEST(Simulation, ASeedReplaysExactly) {
  const Outcome first = Simulate(7, kStepsPerSeed);
  const Outcome second = Simulate(7, kStepsPerSeed);
  EXPECT_EQ(first.num_steps, second.num_steps);
  EXPECT_EQ(first.num_completed, second.num_completed);
  EXPECT_EQ(first.num_cached_tokens, second.num_cached_tokens);
}

std::set<std::string> ViolationsWith(PlantedBug bug) {
  std::set<std::string> violations;
  for (uint64_t seed = 1; seed <= 10; ++seed) violations.insert(Simulate(seed, 500, bug).violation);
  return violations;
}

TEST(Simulation, CatchesABlockReusedBeforeItsReleaseIsAcknowledged) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kReuseBeforeAcknowledgement),
              Contains("a write goes to a block that another sequence holds"));
}

TEST(Simulation, CatchesAReleaseThatWaitsForOneRankOnly) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kAcknowledgeOnFirstRank),
              Contains("a write goes to a block that another sequence holds"));
}

TEST(Simulation, CatchesAReleaseThatWaitsForTheNextStep) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kReleaseWithNextStep),
              Contains("a worker is never released"));
}

TEST(Simulation, CatchesAReleaseThatOvertakesItsStep) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kReleaseIgnoresItsStep),
              Contains("a step names a sequence that was released"));
}

TEST(Simulation, CatchesAReleaseThatOvertakesTheStepSentAhead) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kReleaseIgnoresTheStepAhead),
              Contains("a step names a sequence that was released"));
}

TEST(Simulation, CatchesALostReleaseThatIsNotSentAgain) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kLostReleaseIsNotRepeated),
              Contains("nothing runs, though it could"));
}

TEST(Simulation, CatchesAResultFromAnOldEpoch) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kOldResultIsApplied),
              Contains("a result does not answer its plan"));
}

TEST(Simulation, CatchesATokenThatWasSampledWithoutItsMask) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kLateMaskIsGuessed),
              Contains("a token differs from the sequence's own"));
}

TEST(Simulation, CatchesARankThatRestartsWithinAnEpoch) {
  EXPECT_THAT(ViolationsWith(PlantedBug::kRestartGoesUnnoticed),
              Contains("a step is out of order"));
}

}  // namespace
}  // namespace cistern::simulation
