#include "scheduler/engine/telemetry/metrics.h"

#include <gmock/gmock.h>

namespace cistern {
namespace {

using testing::ContainsRegex;

TEST(Metrics, EveryRankHasItsSeriesBeforeAnyHasReported) {
  MemoryPlan plan;
  plan.capacity.num_ranks = 2;
  Log log(LogFormat::kText);
  const Metrics metrics({}, plan, log);
  EXPECT_THAT(metrics.Scrape(), ContainsRegex(R"(worker_sequences\{[^}]*rank="1"[^}]*\} 0)"));
  EXPECT_THAT(metrics.Scrape(), ContainsRegex(R"(resident_bytes\{[^}]*process="worker1")"));
}

}  // namespace
}  // namespace cistern
