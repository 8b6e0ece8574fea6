#pragma once

#include <cstdint>
#include <string>

namespace cistern::simulation {

// Mistakes in carrying the scheduler's messages, to show that a run notices them.
enum class PlantedBug : uint8_t {
  kNone,
  kReuseBeforeAcknowledgement,  // The scheduler frees blocks as soon as it sends the release.
  kAcknowledgeOnFirstRank,      // It does not wait for the others.
  kReleaseWithNextStep,         // So the last request's release is never sent.
  kReleaseIgnoresItsStep,       // A worker drops a sequence that a step in flight still names.
  kReleaseIgnoresTheStepAhead,  // It waits only for the first of two.
  kLostReleaseIsNotRepeated,    // So its blocks never come back.
  kOldResultIsApplied,          // A result that was on its way when its epoch ended.
  kLateMaskIsGuessed,           // A late mask is taken to allow every token.
  kRestartGoesUnnoticed,        // A rank comes back empty, within the same epoch.
};

struct Outcome {
  std::string violation;  // Empty if all held.
  int64_t num_steps = 0;
  int64_t num_steps_sent_ahead = 0;
  int64_t num_discarded_chunks = 0;  // Computed for a sequence that had ended.
  int64_t num_completed = 0;
  int64_t num_preemptions = 0;
  int64_t num_cached_tokens = 0;
  int64_t num_repeated_releases = 0;
  int64_t num_lost_messages = 0;
  int64_t num_masks = 0;
  int64_t num_late_masks = 0;
  int64_t num_crashes = 0;
  int64_t num_convictions = 0;
};

// Runs the real scheduler core against fake ranks that crash, random clients and a network that
// delays, reorders, repeats and loses releases and their acknowledgements, for at least `num_steps`
// and then until it has drained. The seed decides everything, the capacity too.
Outcome Simulate(uint64_t seed, int num_steps, PlantedBug bug = PlantedBug::kNone);

}  // namespace cistern::simulation
