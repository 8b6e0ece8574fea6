#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "scheduler/plan/plan_memory.h"
#include "tests/scheduler/plan/smollm2_layout.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using testing::Contains;
using testing::HasSubstr;

class ConnectionLimits : public testing::Test {
 protected:
  MemoryPlan Plan(const SizingFlags& flags) const {
    return PlanMemory(model_, kMiB, flags, machine_).value();
  }

  ModelLayout model_ = SmolLm2Layout();
  Machine machine_{.physical_bytes = 64 * kGiB, .num_cpus = 2};
};

TEST_F(ConnectionLimits, LeaveDescriptorsInReserveAndSpareAPortThatAsksForLittle) {
  machine_.max_open_files = 1024;
  const ServingLimits limits = Plan({}).limits;
  EXPECT_THAT(limits.max_http_connections + 3 * limits.max_grpc_connections,
              testing::AllOf(testing::Gt(900), testing::Le(1024 - 64)));
  EXPECT_EQ(Plan({.max_grpc_connections = 10}).limits.max_grpc_connections, 10);
  EXPECT_EQ(Plan({.max_http_connections = 10}).limits.max_grpc_connections, 256);
}

TEST_F(ConnectionLimits, TheDefaultsFitACgroupOfAGibibyteButFlagsMayNot) {
  machine_.cgroup_bytes = kGiB;
  EXPECT_THAT(Plan({}).notices, testing::IsEmpty());
  const MemoryPlan plan = Plan({.max_http_connections = 10'000});
  EXPECT_LT(plan.limits.max_http_connections * (48 * kKiB), 128 * kMiB);
  EXPECT_THAT(plan.notices, Contains(HasSubstr("for socket buffers, so clients get only")));
}

TEST_F(ConnectionLimits, ABudgetAtTheCgroupsLimitGivesUpPoolButNoContext) {
  for (int64_t budget = 500 * kMiB; budget < 1200 * kMiB; budget += 37 * kMiB) {
    machine_.cgroup_bytes.reset();
    const int context = Plan({.memory_bytes = budget}).capacity.max_model_len;
    machine_.cgroup_bytes = budget;
    const MemoryPlan plan = Plan({.memory_bytes = budget});
    EXPECT_EQ(plan.capacity.max_model_len, context) << budget;
    EXPECT_TRUE(CheckFitsMachine(plan, machine_).ok()) << budget;
    if (budget > 850 * kMiB) {
      EXPECT_GT(budget - plan.host.total_bytes(), 100 * kMiB) << budget;
    }
  }
}

}  // namespace
}  // namespace cistern
