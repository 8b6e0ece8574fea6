#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "scheduler/plan/byte_size.h"
#include "scheduler/plan/machine.h"
#include "scheduler/plan/plan_memory.h"
#include "tests/scheduler/plan/smollm2_layout.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(ByteSize, ReadsKubernetesAndEverydaySpellings) {
  EXPECT_EQ(*ParseByteSize("1GiB"), 1073741824);
  EXPECT_EQ(*ParseByteSize("1Gi"), 1073741824);
  EXPECT_EQ(*ParseByteSize("1.5GB"), 1500000000);
  EXPECT_EQ(*ParseByteSize(" 512 mib"), 536870912);
  EXPECT_EQ(*ParseByteSize("2k"), 2000);
  EXPECT_EQ(*ParseByteSize("4096"), 4096);
}

TEST(ByteSize, RefusesFractionsOfMemoryAndOtherNonsense) {
  for (const char* text :
       {"", "GiB", "0.9", "90%", "-1G", "1,5GB", "1GiBs", "nan", "inf", "9999999T"}) {
    EXPECT_FALSE(ParseByteSize(text).ok()) << text;
  }
}

TEST(Cgroup, Version2TakesTheTightestOfTheGroupAndItsAncestors) {
  const TempDir root;
  const auto write = [&](const char* path, const char* text) {
    WriteFile(root.path() / path, text);
  };
  write("proc/self/cgroup", "0::/pods/pod1/app\n");
  write("proc/self/mountinfo", "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  write("sys/fs/cgroup/pods/memory.max", "8000\n");
  write("sys/fs/cgroup/pods/pod1/memory.max", "3000\n");
  write("sys/fs/cgroup/pods/pod1/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pods/pod1/app/memory.max", "max\n");
  write("sys/fs/cgroup/pods/pod1/app/cpu.max", "250000 100000\n");

  const CgroupLimits limits = ReadCgroupLimits(root.path());
  EXPECT_EQ(limits.memory_bytes, 3000);
  EXPECT_EQ(limits.num_cpus, 2.5);

  write("proc/meminfo", "MemFree:  1 kB\nMemAvailable:       2 kB\n");
  EXPECT_EQ(ReadHeadroomBytes(root.path()), 2048);
  write("sys/fs/cgroup/pods/memory.current", "7900\n");
  write("sys/fs/cgroup/pods/memory.stat", "anon 7000\ninactive_file 600\nactive_file 300\n");
  EXPECT_EQ(ReadHeadroomBytes(root.path()), 1000);
}

TEST(Cgroup, Version1IsFoundWhereAContainerMountsItsOwnGroup) {
  const TempDir root;
  const auto write = [&](const char* path, const char* text) {
    WriteFile(root.path() / path, text);
  };
  write("proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n");
  write("proc/self/mountinfo",
        "40 36 0:35 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "41 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "42 36 0:37 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");

  const CgroupLimits limits = ReadCgroupLimits(root.path());
  EXPECT_EQ(limits.memory_bytes, 5000);
  EXPECT_EQ(limits.num_cpus, 0.5);
}

TEST(Cgroup, TheLowerOfMemoryHighAndMemoryMaxIsTheLimit) {
  const TempDir root;
  const auto write = [&](const char* path, const char* text) {
    WriteFile(root.path() / path, text);
  };
  write("proc/self/cgroup", "0::/slice/app\n");
  write("proc/self/mountinfo", "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
  write("sys/fs/cgroup/slice/app/memory.max", "5000\n");
  write("sys/fs/cgroup/slice/app/memory.high", "6000\n");
  write("sys/fs/cgroup/slice/memory.high", "max\n");
  EXPECT_EQ(ReadCgroupLimits(root.path()).memory_bytes, 5000);
  EXPECT_FALSE(ReadCgroupLimits(root.path()).memory_is_throttled);

  write("sys/fs/cgroup/slice/app/memory.high", "4000\n");
  EXPECT_EQ(ReadCgroupLimits(root.path()).memory_bytes, 4000);

  write("sys/fs/cgroup/slice/memory.high", "3000\n");
  write("sys/fs/cgroup/slice/memory.current", "2500\n");
  EXPECT_EQ(ReadCgroupLimits(root.path()).memory_bytes, 3000);
  EXPECT_TRUE(ReadCgroupLimits(root.path()).memory_is_throttled);
  EXPECT_EQ(ReadHeadroomBytes(root.path()), 500);
}

TEST(Cgroup, Version1TakesTheLimitOfAHiddenAncestorButNotTheSoftLimit) {
  const TempDir root;
  const auto write = [&](const char* path, const char* text) {
    WriteFile(root.path() / path, text);
  };
  write("proc/self/cgroup", "4:memory:/task/app\n");
  write("proc/self/mountinfo",
        "41 36 0:36 /task/app /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/memory.soft_limit_in_bytes", "1000\n");
  write("sys/fs/cgroup/memory/memory.stat", "cache 0\nhierarchical_memory_limit 4096\n");
  EXPECT_EQ(ReadCgroupLimits(root.path()).memory_bytes, 4096);
}

TEST(Cgroup, NoFilesMeanNoLimits) {
  const CgroupLimits limits = ReadCgroupLimits(TempDir().path());
  EXPECT_EQ(limits.memory_bytes, std::nullopt);
  EXPECT_EQ(limits.num_cpus, std::nullopt);
}

class PlanTest : public testing::Test {
 protected:
  absl::StatusOr<MemoryPlan> Plan(const SizingFlags& flags) const {
    return PlanMemory(model_, kMiB, flags, machine_);
  }

  ModelLayout model_ = SmolLm2Layout();
  Machine machine_{.physical_bytes = 64 * kGiB, .num_cpus = 2};
};

TEST_F(PlanTest, ThePoolTakesAllThatTheBudgetLeaves) {
  for (int64_t budget = 512 * kMiB; budget < 4 * kGiB; budget += 77 * kMiB + 1) {
    const MemoryPlan plan = *Plan({.memory_bytes = budget});
    EXPECT_LE(plan.host.total_bytes(), budget);
    // One block: 30 layers, 3 heads of 64, keys and values, 2 bytes, 16 tokens. It also costs
    // books, and request memory while the pool bounds the context.
    EXPECT_LT(budget - plan.host.total_bytes(), 30 * 3 * 64 * 2 * 2 * 16 + 32 * kKiB);
  }
}

TEST_F(PlanTest, LocalRanksShareTheBudgetAndTheCpus) {
  const MemoryPlan one = *Plan({.memory_bytes = 2 * kGiB});
  const MemoryPlan two = *Plan({.memory_bytes = 2 * kGiB, .num_ranks = 2});
  EXPECT_EQ(two.capacity.num_threads, 1);
  EXPECT_NEAR(two.host.total_bytes(), 2 * kGiB - kMiB, kMiB);
  EXPECT_LT(two.capacity.num_blocks, one.capacity.num_blocks);
  EXPECT_GT(two.capacity.num_blocks, one.capacity.num_blocks * 0.9);  // Not half: it is split too.
  EXPECT_FALSE(Plan({.num_ranks = 10}).ok());
}

TEST_F(PlanTest, RemoteRanksAreOutsideTheBudget) {
  const MemoryPlan plan = *Plan({.memory_bytes = 512 * kMiB,
                                 .kv_cache_tokens = 16000,
                                 .num_ranks = 2,
                                 .ranks_are_remote = true});
  ASSERT_EQ(plan.remote_hosts.size(), 2);
  const auto kv_bytes = [](const MemoryAccount& account) {
    const auto part = std::ranges::find(account.parts, "kv_cache", &MemoryPart::name);
    return part == account.parts.end() ? 0 : part->bytes;
  };
  constexpr int64_t kHeadBytes = 16000 * 30 * 64 * 2 * 2;
  EXPECT_THAT((std::vector{kv_bytes(plan.remote_hosts[0]), kv_bytes(plan.remote_hosts[1])}),
              testing::UnorderedElementsAre(kHeadBytes, 2 * kHeadBytes));
  EXPECT_EQ(kv_bytes(plan.host), 0);
}

TEST_F(PlanTest, TheSmallestBudgetThatARefusalNamesIsExact) {
  for (SizingFlags flags :
       {SizingFlags{}, SizingFlags{.kv_cache_tokens = 50000}, SizingFlags{.max_model_len = 8192}}) {
    flags.memory_bytes = 100 * kMiB;
    const std::string refusal(MessageOf(Plan(flags).status()));
    EXPECT_THAT(refusal, HasSubstr("weights 256.7 + kv_cache"));
    const int64_t smallest = std::stoll(refusal.substr(refusal.rfind("--memory ") + 9)) * kMiB;

    flags.memory_bytes = smallest;
    EXPECT_THAT(Plan(flags), IsOk());
    flags.memory_bytes = smallest - kMiB;
    EXPECT_FALSE(Plan(flags).ok());
  }
}

TEST_F(PlanTest, DefaultsThatGiveWaySaySo) {
  EXPECT_THAT(Plan({.memory_bytes = kGiB})->notices, IsEmpty());
  const MemoryPlan tight = *Plan({.memory_bytes = 512 * kMiB, .max_grpc_calls = 500});
  EXPECT_EQ(tight.capacity.max_model_len, tight.num_kv_cache_tokens());
  EXPECT_THAT(tight.notices, Contains(HasSubstr("--max-model-len is lowered")));
  EXPECT_THAT(tight.notices, Contains(HasSubstr("cut to 25%")));
  EXPECT_EQ(tight.limits.max_http_connections, 512);
  EXPECT_EQ(tight.limits.max_grpc_calls, 500);
}

TEST_F(PlanTest, LimitsGiveWayNoFurtherThanAUsefulContextNeeds) {
  for (int64_t budget = 620 * kMiB; budget < 700 * kMiB; budget += 4 * kMiB) {
    EXPECT_NEAR(Plan({.memory_bytes = budget})->num_kv_cache_tokens(), 8192 + 64, 64) << budget;
  }
}

TEST_F(PlanTest, GrammarsTakeNothingButPoolThatTheContextDoesNotNeed) {
  std::set<bool> has_grammars;
  for (int64_t budget = 450 * kMiB; budget < 2 * kGiB; budget += 23 * kMiB) {
    const MemoryPlan plan = *Plan({.memory_bytes = budget});
    const MemoryPlan without = *Plan({.memory_bytes = budget, .grammar_bytes = 0});
    EXPECT_EQ(plan.capacity.max_model_len, without.capacity.max_model_len) << budget;
    EXPECT_EQ(plan.limits.max_request_bytes, without.limits.max_request_bytes) << budget;
    EXPECT_EQ(plan.capacity.takes_masks, plan.limits.grammar_process_bytes > 0);
    EXPECT_EQ(plan.notices.size(), without.notices.size() + (plan.capacity.takes_masks ? 0 : 1));
    has_grammars.insert(plan.capacity.takes_masks);
  }
  EXPECT_EQ(has_grammars.size(), 2);
}

TEST_F(PlanTest, TheBoundThatANoticeOffersForGrammarsIsTheLeastAndShortensTheContext) {
  const MemoryPlan without = *Plan({.memory_bytes = 600 * kMiB});
  const std::string& notice = without.notices.back();
  const int64_t least = std::stoll(notice.substr(notice.rfind("--grammar-memory ") + 17)) * kMiB;

  const MemoryPlan with = *Plan({.memory_bytes = 600 * kMiB, .grammar_bytes = least});
  EXPECT_EQ(with.limits.grammar_process_bytes, least);
  EXPECT_LE(with.host.total_bytes(), 600 * kMiB);
  EXPECT_LT(with.capacity.max_model_len, without.capacity.max_model_len);
  EXPECT_THAT(Plan({.grammar_bytes = least - kMiB}), FailsWith("--grammar-memory of"));
  EXPECT_THAT(Plan({.memory_bytes = 600 * kMiB, .grammar_bytes = kGiB}),
              FailsWith("or lower --grammar-memory"));
}

TEST_F(PlanTest, GrammarsGiveWayOnAMachineThatOnlyJustHoldsTheRest) {
  machine_.physical_bytes = Plan({.grammar_bytes = 0})->host.total_bytes();
  EXPECT_THAT(CheckFitsMachine(*Plan({}), machine_), IsOk());
}

TEST_F(PlanTest, APlanForALargerMachineHasTheGrammarsThatItWouldHaveThere) {
  const int64_t there = Plan({})->limits.grammar_process_bytes;
  ASSERT_GT(there, 0);
  machine_.physical_bytes = 100 * kMiB;
  EXPECT_EQ(Plan({})->limits.grammar_process_bytes, there);
  for (int64_t budget = 4 * kGiB; budget < 12 * kGiB; budget += kGiB) {
    EXPECT_EQ(Plan({.memory_bytes = budget})->limits.grammar_process_bytes, there) << budget;
  }
}

TEST_F(PlanTest, FlagsThatContradictTheModelOrEachOtherAreRefused) {
  EXPECT_THAT(Plan({.max_model_len = 8193}), FailsWith("the model's context of 8192"));
  EXPECT_THAT(Plan({.kv_cache_tokens = 64, .max_model_len = 65}),
              FailsWith("--kv-cache-tokens 64"));
}

TEST_F(PlanTest, ACgroupsLimitIsTheDefaultBudgetAndACeiling) {
  machine_.cgroup_bytes = 2 * kGiB;
  const MemoryPlan plan = *Plan({});
  EXPECT_THAT(plan.host.total_bytes(),
              testing::AllOf(testing::Gt(1800 * kMiB), testing::Lt(1950 * kMiB)));
  EXPECT_THAT(CheckFitsMachine(plan, machine_), IsOk());
  EXPECT_THAT(CheckFitsMachine(*Plan({.memory_bytes = 3 * kGiB}), machine_),
              FailsWith("over the cgroup's limit of 2048.0 MiB"));

  machine_.cgroup_bytes = 300 * kMiB;
  EXPECT_THAT(Plan({}), FailsWith("The smallest budget that works"));
}

}  // namespace
}  // namespace cistern
