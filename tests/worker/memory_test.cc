// What a worker takes from the system and gives back, as the kernel and the allocator see it.
#include <absl/cleanup/cleanup.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <semaphore>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/model/memory/worker_memory.h"
#include "common/os/file.h"
#include "tests/kernels/test_masks.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/allocation_guard.h"
#include "tests/worker/test_worker.h"
#include "worker/runtime/host_arena.h"
#include "worker/service/cpu_device.h"

namespace cistern {
namespace {

using ::testing::Optional;

// 48 MiB of KV.
constexpr Capacity kLargePool{
    .num_blocks = 16384, .max_model_len = 96, .max_num_seqs = 3, .max_num_batched_tokens = 64};

int64_t ProcessBytes(const std::string& field) {
  const std::string status = ReadFile("/proc/self/status").value();
  return kKiB * std::stoll(status.substr(status.find(field + ":") + field.size() + 1));
}

int64_t ResidentBytes(std::span<std::byte> pages) {
  std::vector<unsigned char> flags(pages.size() / getpagesize());
  EXPECT_EQ(mincore(pages.data(), pages.size(), flags.data()), 0);
  return getpagesize() * std::ranges::count_if(flags, [](unsigned char flag) { return flag & 1; });
}

// While the result lives, the system refuses this process more than 16 MiB of new memory.
auto RunShortOfMemory() {
  rlimit original{};
  getrlimit(RLIMIT_DATA, &original);
  rlimit lowered = original;
  lowered.rlim_cur = ProcessBytes("VmData") + (16 * kMiB);
  setrlimit(RLIMIT_DATA, &lowered);
  return absl::Cleanup([original] { setrlimit(RLIMIT_DATA, &original); });
}

// Keeps the compiler from leaving out an allocation that nothing uses.
void* Observed(void* memory) {
  void* volatile seen = memory;
  return seen;
}

// The allocations between a plan and its result.
int64_t AllocationsInStep(TestWorker& worker, std::vector<Chunk> chunks) {
  const StepPlan plan = worker.NextPlan(std::move(chunks));
  int64_t num_allocations = -1;
  const AllocationGuard guard;
  const absl::Status status =
      worker->Step(plan, [&](const StepResult&) { num_allocations = guard.num_allocations(); });
  EXPECT_THAT(status, IsOk());
  return num_allocations;
}

Chunk WithEveryFeature(Chunk chunk) {
  chunk.start->num_top_prompt_logprobs = kMaxTopLogprobs;
  chunk.start->sampling = {.rules = {.repetition_penalty = 1.2F,
                                     .frequency_penalty = 0.5F,
                                     .presence_penalty = 0.5F,
                                     .temperature = 0.8F,
                                     .min_p = 0.001F,
                                     .top_k = 200,
                                     .top_p = 0.9F},
                           .logit_bias = std::vector<LogitBias>(kMaxLogitBiases, {3, 0.001F}),
                           .stop_tokens = Prompt(kMaxStopTokens),
                           .min_tokens = 2,
                           .num_top_logprobs = kMaxTopLogprobs};
  return Scoring(std::move(chunk));
}

TEST(AllocationTest, NoStepAllocates) {
  for (const auto& [kv_format, arithmetic] : {std::pair(KvFormat::kF16, CpuArithmetic::kF32),
                                              {KvFormat::kF32, CpuArithmetic::kF32},
                                              {KvFormat::kF16, CpuArithmetic::kBf16}}) {
    Capacity capacity = kMaskedCapacity;
    capacity.cpu_arithmetic = arithmetic;
    capacity.kv_format = kv_format;
    // Wide enough that the back end shares its ops among threads.
    TestWorker worker(MakeCheckpoint({.vocab_size = 5000, .hidden_size = 128, .biases = true}),
                      capacity);
    const Acknowledgement waiting = worker.Release(2, {1});

    // The first step is the largest, with the largest result.
    EXPECT_EQ(AllocationsInStep(worker, {WithEveryFeature(FirstChunk(1, Prompt(32), {0, 1})),
                                         WithEveryFeature(FirstChunk(2, Prompt(31, 1), {2, 3})),
                                         WithEveryFeature(FirstChunk(3, Prompt(1), {4}))}),
              0);
    EXPECT_EQ(AllocationsInStep(worker, {NextChunk(1, 32, {5}), NextChunk(2, 31),
                                         FirstChunk(4, Prompt(40), {0, 1, 6}, 32)}),
              0);
    EXPECT_THAT(*waiting, Optional(IsOk()));
    EXPECT_EQ(AllocationsInStep(worker, {NextChunk(4, 40)}), 0);
    ASSERT_THAT(worker->PutMasks({worker.epoch(), StepId(4), {MaskOf(Prompt(50), 5000), nullptr}}),
                IsOk());
    EXPECT_EQ(AllocationsInStep(worker, {Masked(NextChunk(2, 32, {7})), Masked(NextChunk(4, 41))}),
              0);
  }
}

TEST(AllocationTest, GuardSeesAnotherThreadAllocateDuringAStep) {
  TestWorker worker;
  std::binary_semaphore ready(0);
  std::binary_semaphore asked(0);
  std::binary_semaphore done(0);
  const std::jthread other([&] {
    ready.release();
    asked.acquire();
    std::free(Observed(std::malloc(8)));
    done.release();
  });
  ready.acquire();
  worker.DuringSteps([&] {
    asked.release();
    done.acquire();
  });
  EXPECT_EQ(AllocationsInStep(worker, {FirstChunk(1, Prompt(5), {0})}), 1);
}

TEST(AllocationTest, GuardSeesEveryWayToAllocate) {
  const AllocationGuard guard;
  std::free(Observed(std::realloc(Observed(std::malloc(8)), 4096)));
  std::free(Observed(std::calloc(1, 8)));
  std::free(Observed(std::aligned_alloc(64, 64)));
  operator delete(Observed(operator new(8)));
  operator delete(Observed(operator new(64, std::align_val_t{64})), std::align_val_t{64});
  void* aligned = nullptr;
  const int error = posix_memalign(&aligned, 64, 64);
  std::free(Observed(aligned));
  EXPECT_EQ(guard.num_allocations(), 7);
  EXPECT_EQ(error, 0);
}

TEST(ArenaTest, WorkerTakesWhatThePlanCountsAndAllOfItIsResident) {
  const TempDir dir;
  MakeCheckpoint().Write(dir.path());
  const auto model = LoadModel(dir.path(), kLargePool, 0, CpuDevice()).value();
  MaskInbox inbox;
  const StepResult& result = *model->runner.Run({}, {}, model->accounting.blocks(), inbox).value();
  const int64_t result_bytes =
      static_cast<int64_t>((result.chunks.capacity() * sizeof(ChunkResult)) +
                           (result.logprobs.capacity() * sizeof(TokenLogprob)));

  EXPECT_EQ(ResidentBytes(model->arena->bytes()) +
                ResidentBytes(model->accounting_memory->bytes()) + result_bytes,
            WorkerMemoryFor(InspectModel(dir.path()).value(), kLargePool).total());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(model->arena->bytes().data()) % (2 * kMiB), 0U);
}

TEST(ArenaTest, OneThatSeveralThreadsTouchIsAllResident) {
  const int64_t size = (259 * kMiB) + getpagesize();
  const auto arena = MakeHostArena({.offset = size}).value();
  EXPECT_EQ(ResidentBytes(arena->bytes()), size);
}

TEST(ArenaTest, RefusalGivesTheWholeSize) {
  const auto shortage = RunShortOfMemory();
  EXPECT_THAT(MakeHostArena({.offset = 1024 * kMiB}), FailsWith("refused the worker 1024 MiB"));
}

TEST(ArenaTest, WorkerThatCannotHaveItsMemorySaysSoAndCanTryAgain) {
  const TempDir dir;
  MakeCheckpoint().Write(dir.path());
  Worker worker(CpuDevice());
  EXPECT_THAT(worker.Initialize(Epoch(1), dir.path(), {}, {}), FailsWith("num_blocks is 0"));
  Capacity too_long = kLargePool;
  too_long.max_model_len = TinyModel().max_position_embeddings + 1;
  EXPECT_THAT(worker.Initialize(Epoch(1), dir.path(), too_long, {}), FailsWith("over the model's"));
  {
    const auto shortage = RunShortOfMemory();
    EXPECT_THAT(worker.Initialize(Epoch(1), dir.path(), kLargePool, {}),
                FailsWith("the system refused the worker"));
  }
  EXPECT_THAT(worker.Sleep(Epoch()), FailsWith("not been initialised"));
  EXPECT_THAT(worker.Initialize(Epoch(1), dir.path(), kLargePool, {}), IsOk());
}

TEST(SleepTest, ReturnsThePoolAndWakesToTheSameBitsWithoutTheFiles) {
  TestWorker worker(MakeCheckpoint(), kLargePool);
  const StepResult before = worker.Step({Scoring(FirstChunk(1, Prompt(20), {0, 1}))}).value();
  EXPECT_THAT(worker->Sleep(worker.epoch()), FailsWith("holds sequences"));
  worker.Release(1, {1});
  std::filesystem::remove_all(worker.dir());

  const int64_t awake_bytes = ProcessBytes("RssAnon");
  const int64_t freed_bytes = worker->Sleep(worker.epoch()).value();
  const int64_t asleep_bytes = ProcessBytes("RssAnon");
  EXPECT_GE(freed_bytes, 48 * kMiB);
  EXPECT_GE(awake_bytes - asleep_bytes, 46 * kMiB);
  EXPECT_EQ(worker->Sleep(worker.epoch()).value(), 0);

  EXPECT_EQ(worker->Wake(worker.epoch()).value(), freed_bytes);
  EXPECT_GE(ProcessBytes("RssAnon") - asleep_bytes, 46 * kMiB);
  EXPECT_EQ(worker->Wake(worker.epoch()).value(), 0);
  EXPECT_EQ(worker.Step({Scoring(FirstChunk(2, Prompt(20), {2, 3}))}).value().logprobs,
            before.logprobs);
  EXPECT_THAT(worker.Step({FirstChunk(3, Prompt(20), {0, 4}, 16)}), FailsWith("not been filled"));
}

TEST(SleepTest, WakeThatFailsStaysAsleep) {
  TestWorker worker(MakeCheckpoint(), kLargePool);
  ASSERT_THAT(worker->Sleep(worker.epoch()), IsOk());
  {
    const auto shortage = RunShortOfMemory();
    EXPECT_THAT(worker->Wake(worker.epoch()), FailsWith("the system refused the worker"));
  }
  EXPECT_THAT(worker.Step({FirstChunk(1, Prompt(5), {0})}), FailsWith("asleep"));

  EXPECT_GT(worker->Wake(worker.epoch()).value(), 0);
  worker.StartNextEpoch();
  EXPECT_THAT(worker.Step({FirstChunk(1, Prompt(5), {0})}), IsOk());
}

TEST(SleepTest, NewEpochStartsAwake) {
  TestWorker worker;
  ASSERT_THAT(worker->Sleep(worker.epoch()), IsOk());
  worker.StartNextEpoch();
  EXPECT_THAT(worker.Step({FirstChunk(1, Prompt(5), {0})}), IsOk());
}

}  // namespace
}  // namespace cistern
