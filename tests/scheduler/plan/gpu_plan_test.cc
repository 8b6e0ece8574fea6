// Finding a GPU, choosing it, and planning for it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <string>
#include <string_view>

#include "scheduler/plan/choose_device.h"
#include "scheduler/plan/gpu.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// With a shell script in place of the worker.
absl::StatusOr<Gpu> Probe(const std::string& script, milliseconds timeout = milliseconds(60000)) {
  const TempDir dir;
  const std::filesystem::path program = dir.path() / "worker";
  WriteFile(program, "#!/bin/sh\n" + script);
  permissions(program, std::filesystem::perms::owner_all);
  return ProbeGpu(program, timeout);
}

absl::StatusOr<Gpu> ProbeWithFree(int64_t free_bytes) {
  return Probe(fmt::format(
      R"(echo '{{"name": "G", "free_bytes": {}, "total_bytes": {}, "resident_bytes": 7}}')",
      free_bytes, 8 * kGiB));
}

TEST(ProbeGpu, CountsWhatIsInUseAsTheContextUpToAGibibyte) {
  const Gpu idle = ProbeWithFree(8 * kGiB - 300 * kMiB).value();
  EXPECT_EQ(idle.name, "G");
  EXPECT_EQ(idle.resident_bytes, 7);
  EXPECT_EQ(idle.context_bytes, 300 * kMiB);
  EXPECT_EQ(idle.available_bytes, 8 * kGiB);

  const Gpu shared = ProbeWithFree(2 * kGiB).value();
  EXPECT_EQ(shared.context_bytes, kGiB);
  EXPECT_EQ(shared.available_bytes, 3 * kGiB);
}

TEST(ProbeGpu, EveryFailureIsOneLine) {
  EXPECT_EQ(MessageOf(Probe("echo noise >&2; echo 'worker: no GPU' >&2; exit 1").status()),
            "no GPU");
  EXPECT_THAT(Probe("echo \"$0: cannot load libx\" >&2; exit 127"),
              FailsWith("worker exited with status 127: cannot load libx"));
  EXPECT_THAT(Probe("kill -KILL $$"), FailsWith("worker was killed by signal 9"));
  EXPECT_THAT(Probe("exec sleep 600", milliseconds(20)), FailsWith("did not answer in 0.02 s"));
  for (const char* script : {"", "echo '[1]'", R"(echo '{"name": "G", "free_bytes": "1"}')"}) {
    EXPECT_THAT(Probe(script), FailsWith("did not describe a GPU")) << script;
  }
  EXPECT_THAT(ProbeWithFree(9 * kGiB), FailsWith("did not describe a GPU"));
  EXPECT_THAT(ProbeGpu(TempDir().path() / "worker", milliseconds(0)),
              FailsWith("this build has no worker"));
}

int64_t Part(const MemoryAccount& account, std::string_view name) {
  for (const MemoryPart& part : account.parts) {
    if (part.name == name) return part.bytes;
  }
  return 0;
}

// Of Llama 3.1 8B: 32 layers, 8 heads of 128, keys and values, 2 bytes, 16 tokens.
constexpr int64_t kBlockBytes = 32 * 8 * 128 * 2 * 2 * 16;

ModelLayout Llama8B(std::string_view dtype = "bfloat16", int head_size = 128) {
  const TempDir dir;
  WriteFile(dir.path() / "config.json", fmt::format(R"({{
      "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
      "max_position_embeddings": 8192, "torch_dtype": "{}", "head_dim": {}}})",
                                                    dtype, head_size));
  return InspectModelConfig(dir.path()).value();
}

class GpuPlanTest : public testing::Test {
 protected:
  absl::StatusOr<MemoryPlan> Plan(const SizingFlags& flags, Device asked = Device::kCuda,
                                  Purpose purpose = Purpose::kRun) {
    ASSIGN_OR_RETURN(choice_, ChooseDevice(asked, flags, host_, purpose, [this] {
                       ++num_probes_;
                       return gpu_;
                     }));
    return PlanForDevice(model_, kMiB, flags, host_, purpose, choice_);
  }

  // The reason that `auto` gives, which must have chosen the CPU.
  std::string WhyCpu(const SizingFlags& flags) {
    EXPECT_EQ(Plan(flags, Device::kAuto).value().capacity.device, DeviceKind::kCpu);
    return choice_.summary;
  }

  ModelLayout model_ = Llama8B();
  Machine host_{.physical_bytes = 64 * kGiB, .num_cpus = 2};
  absl::StatusOr<Gpu> gpu_ = Gpu{.name = "H100",
                                 .available_bytes = 80 * kGiB,
                                 .context_bytes = 500 * kMiB,
                                 .resident_bytes = 300 * kMiB};
  DeviceChoice choice_;
  int num_probes_ = 0;
};

TEST_F(GpuPlanTest, TheArenaIsOnTheGpuAndTheRestOnTheHost) {
  const MemoryPlan plan = Plan({}, Device::kAuto).value();
  EXPECT_THAT(choice_.summary, HasSubstr("chose the GPU, as H100"));
  EXPECT_THAT(plan.notices, IsEmpty());
  EXPECT_EQ(plan.capacity.max_num_batched_tokens, 2048);
  EXPECT_EQ(
      plan.capacity.cuda,
      (CudaOptions{.use_graphs = true, .library_bytes = kGiB, .host_library_bytes = 512 * kMiB}));

  ASSERT_EQ(plan.devices.size(), 1);
  const MemoryAccount& device = plan.devices.front();
  EXPECT_NEAR(Part(device, "weights"), 2 * 8030261248, 3 * kMiB);
  EXPECT_EQ(Part(device, "kv_cache"), plan.capacity.num_blocks * kBlockBytes);
  EXPECT_EQ(Part(device, "context"), 500 * kMiB);
  EXPECT_EQ(Part(device, "libraries"), kGiB);
  EXPECT_NEAR(device.total_bytes(), 80 * kGiB, 2 * kBlockBytes);

  EXPECT_EQ(Part(plan.host, "weights") + Part(plan.host, "kv_cache"), 0);
  EXPECT_GT(Part(plan.host, "pinned"), 0);
  EXPECT_GT(Part(plan.host, "runtime"), (300 + 512) * kMiB);
}

TEST_F(GpuPlanTest, EachRankHasAGpuWithItsShareAndRoomForNccl) {
  const MemoryPlan plan = Plan({.num_ranks = 4}).value();
  ASSERT_EQ(plan.devices.size(), 4);
  for (const MemoryAccount& device : plan.devices) {
    EXPECT_NEAR(Part(device, "weights"), 2 * 8030261248 / 4.0, 3 * kMiB);
    EXPECT_EQ(Part(device, "kv_cache"), plan.capacity.num_blocks * kBlockBytes / 4);
    EXPECT_GT(Part(device, "collectives"), 0);
    EXPECT_EQ(Part(device, "libraries"), 2 * kGiB);
    EXPECT_NEAR(device.total_bytes(), 80 * kGiB, 2 * kBlockBytes);
  }
  EXPECT_GT(Part(plan.host, "runtime"), 4 * (300 + 512) * kMiB);
}

TEST_F(GpuPlanTest, RemoteGpusAreNotProbedButDescribedByTheFlags) {
  SizingFlags flags{.num_ranks = 2, .ranks_are_remote = true};
  EXPECT_THAT(WhyCpu(flags), HasSubstr("without --gpu-memory"));
  EXPECT_THAT(Plan(flags), FailsWith("needs --gpu-memory"));
  flags.gpu_memory_bytes = 24 * kGiB;
  EXPECT_NEAR(Plan(flags)->devices.at(1).total_bytes(), 24 * kGiB, 2 * kBlockBytes);
  EXPECT_EQ(num_probes_, 0);
}

TEST_F(GpuPlanTest, FlagsReachTheWorker) {
  const MemoryPlan plan = Plan({.kv_cache_tokens = 9000,
                                .gpu_library_bytes = 2 * kGiB,
                                .host_library_bytes = 3 * kGiB,
                                .enforce_eager = true,
                                .batch_invariant = true})
                              .value();
  EXPECT_EQ(plan.num_kv_cache_tokens(), 9008);
  EXPECT_EQ(plan.capacity.cuda, (CudaOptions{.use_graphs = false,
                                             .batch_invariant = true,
                                             .library_bytes = 2 * kGiB,
                                             .host_library_bytes = 3 * kGiB,
                                             .host_is_bounded = true}));
  EXPECT_GT(Part(plan.host, "runtime"), 3 * kGiB);
  EXPECT_EQ(Part(plan.devices.front(), "libraries"), 2 * kGiB);
}

TEST_F(GpuPlanTest, ThePoolTakesAllThatTheBudgetLeaves) {
  for (int64_t budget = 18 * kGiB; budget < 80 * kGiB; budget += 7 * kGiB + 777777) {
    const int64_t total = Plan({.gpu_memory_bytes = budget})->devices.front().total_bytes();
    EXPECT_LE(total, budget);
    EXPECT_LT(budget - total, kBlockBytes + 2 * kMiB);  // The driver maps pages of 2 MiB.
  }
}

TEST_F(GpuPlanTest, ADisplayIsLeftRoomUnlessTheModelOrAFlagWantsIt) {
  gpu_->drives_display = true;
  gpu_->available_bytes = 24 * kGiB;
  const auto left = [&](const SizingFlags& flags) {
    return gpu_->available_bytes - Plan(flags)->devices.front().total_bytes();
  };
  EXPECT_NEAR(left({}), 1536 * kMiB, 2 * kBlockBytes);
  EXPECT_THAT(Plan({})->notices, ElementsAre(HasSubstr("drives a display, so 1536.0 MiB")));
  EXPECT_NEAR(left({.gpu_memory_bytes = 24 * kGiB}), 0, 2 * kBlockBytes);

  gpu_->available_bytes = 18 * kGiB;
  EXPECT_EQ(Plan({})->capacity.max_model_len, 8192);
  EXPECT_LT(left({}), 512 * kMiB);
}

TEST_F(GpuPlanTest, AGpuThatSharesTheHostsMemoryIsInTheHostsSum) {
  gpu_->shares_host_memory = true;
  const MemoryPlan modest = Plan({}).value();
  EXPECT_EQ(Part(modest.devices.front(), "kv_cache"), kGiB);
  EXPECT_EQ(Part(modest.host, "gpu"), modest.devices.front().total_bytes());

  const MemoryPlan bounded = Plan({.memory_bytes = 32 * kGiB}).value();
  EXPECT_LE(bounded.host.total_bytes(), 32 * kGiB);
  EXPECT_GT(Part(bounded.devices.front(), "kv_cache"), 13 * kGiB);
  EXPECT_THAT(bounded.notices, IsEmpty());
  EXPECT_THAT(Plan({.memory_bytes = 8 * kGiB}), FailsWith("works is --memory"));
  EXPECT_THAT(Plan({.gpu_memory_bytes = 70 * kGiB}), FailsWith("over this machine's memory"));

  // A long context gets up to half of what the model leaves.
  model_.spec.default_context = model_.spec.max_position_embeddings = 131072;
  EXPECT_EQ(Plan({})->capacity.max_model_len, 131072);
  gpu_->available_bytes = 32 * kGiB;
  EXPECT_NEAR(Plan({})->devices.front().total_bytes(), 25 * kGiB, 512 * kMiB);
}

TEST_F(GpuPlanTest, TheSmallestBudgetThatARefusalNamesIsExact) {
  for (SizingFlags flags : {SizingFlags{}, SizingFlags{.kv_cache_tokens = 50000}}) {
    flags.gpu_memory_bytes = 8 * kGiB;
    const std::string refusal(MessageOf(Plan(flags).status()));
    EXPECT_THAT(refusal, HasSubstr("context 500.0 + libraries 1024.0 = "));
    const int64_t smallest = std::stoll(refusal.substr(refusal.rfind("--gpu-memory ") + 13)) * kMiB;

    flags.gpu_memory_bytes = smallest;
    EXPECT_THAT(Plan(flags), IsOk());
    flags.gpu_memory_bytes = smallest - kMiB;
    EXPECT_THAT(Plan(flags, Device::kAuto), FailsWith("is too small"));
  }
}

TEST_F(GpuPlanTest, ABudgetOverWhatIsFreeIsOnlyShown) {
  const SizingFlags flags{.gpu_memory_bytes = 80 * kGiB + 1};
  EXPECT_THAT(Plan(flags), FailsWith("over the 81920.0 MiB that H100 has free"));
  EXPECT_THAT(Plan(flags, Device::kCuda, Purpose::kShow)->notices,
              ElementsAre(HasSubstr("that H100 has free")));
}

TEST_F(GpuPlanTest, TheHostsBudgetBoundsThePoolThroughItsBooks) {
  const MemoryPlan roomy = Plan({}).value();
  const int64_t budget = roomy.host.total_bytes() - kMiB;
  const MemoryPlan plan = Plan({.memory_bytes = budget}).value();
  EXPECT_LE(plan.host.total_bytes(), budget);
  EXPECT_LT(plan.capacity.num_blocks, roomy.capacity.num_blocks);
  EXPECT_THAT(plan.notices, ElementsAre(HasSubstr("--memory leaves the host room")));
  Capacity bounded = roomy.capacity;
  bounded.cuda.host_is_bounded = true;
  EXPECT_EQ(Plan({.memory_bytes = 32 * kGiB})->capacity, bounded);
  EXPECT_THAT(Plan({.memory_bytes = 512 * kMiB}), FailsWith("works is --memory"));
}

TEST_F(GpuPlanTest, OnlyAnF16CheckpointRunsInF16) {
  EXPECT_EQ(Plan({})->capacity.activation_dtype, DType::kBf16);
  model_ = Llama8B("float16");
  EXPECT_EQ(Plan({})->capacity.activation_dtype, DType::kF16);
  EXPECT_EQ(Plan({})->capacity.kv_format, KvFormat::kF16);
  EXPECT_THAT(Plan({})->notices, IsEmpty());
  model_ = Llama8B("float32");
  EXPECT_EQ(Plan({})->capacity.activation_dtype, DType::kBf16);
  EXPECT_EQ(Plan({})->capacity.kv_format, KvFormat::kBf16);
  EXPECT_THAT(Plan({})->notices, ElementsAre(HasSubstr("narrowed to bf16")));
}

TEST_F(GpuPlanTest, DTypeChoosesThe16BitTypeUnlessTheModelOverflowsIt) {
  EXPECT_EQ(Plan({.dtype = DType::kF16})->capacity.activation_dtype, DType::kF16);
  EXPECT_THAT(Plan({.dtype = DType::kF16})->notices, ElementsAre(HasSubstr("narrowed to f16")));
  model_ = Llama8B("float16");
  EXPECT_EQ(Plan({.dtype = DType::kBf16})->capacity.activation_dtype, DType::kBf16);
  model_.spec.overflows_f16 = true;
  EXPECT_THAT(Plan({.dtype = DType::kF16}), FailsWith("overflow --dtype float16"));
}

TEST_F(GpuPlanTest, FlagsThatNeedTheCpuSpareTheProbe) {
  EXPECT_THAT(WhyCpu({.dtype = DType::kF32}), HasSubstr("--dtype float32"));
  EXPECT_THAT(Plan({.dtype = DType::kF32}), FailsWith("--dtype float32"));
  EXPECT_THAT(Plan({}, Device::kCpu)->devices, IsEmpty());
  EXPECT_THAT(WhyCpu({.kv_format = KvFormat::kF32}), HasSubstr("--kv-cache-dtype f32"));
  EXPECT_THAT(Plan({.kv_format = KvFormat::kF32}), FailsWith("--kv-cache-dtype f32"));
  EXPECT_THAT(Plan({.memory_bytes = 512 * kMiB}, Device::kAuto), FailsWith("is too small"));
  EXPECT_THAT(choice_.summary, HasSubstr("CUDA needs more than 512.0 MiB"));
  EXPECT_EQ(num_probes_, 0);
}

TEST_F(GpuPlanTest, AModelThatTheKernelsCannotRunGoesToTheCpu) {
  model_ = Llama8B("bfloat16", 80);
  EXPECT_THAT(WhyCpu({}), HasSubstr("this model's are of 80"));
  EXPECT_THAT(Plan({}), FailsWith("this model's are of 80"));
}

TEST_F(GpuPlanTest, AModelThatDoesNotFitGoesToTheCpuWithAWarning) {
  gpu_->available_bytes = 12 * kGiB;
  EXPECT_THAT(WhyCpu({}), HasSubstr("does not fit"));
  EXPECT_THAT(Plan({}, Device::kAuto)->notices,
              Contains(HasSubstr("the GPU's free memory of 12288.0 MiB is too small")));
  EXPECT_THAT(Plan({}), FailsWith("is too small"));
  EXPECT_THAT(Plan({.memory_bytes = 4 * kGiB}, Device::kAuto),
              testing::AllOf(FailsWith("works is --gpu-memory"), FailsWith("works is --memory")));
}

TEST_F(GpuPlanTest, WithoutAGpuOneIsAssumedOnlyToShowAPlanOfAGivenSize) {
  gpu_ = absl::UnavailableError("there is none");
  EXPECT_EQ(WhyCpu({}), "chose the CPU, as there is none");
  EXPECT_THAT(Plan({}, Device::kCuda, Purpose::kShow), FailsWith("--device cuda: there is none"));
  const SizingFlags flags{.gpu_memory_bytes = 40 * kGiB};
  EXPECT_THAT(Plan(flags, Device::kAuto), FailsWith("--gpu-memory: there is none"));

  const MemoryPlan plan = Plan(flags, Device::kCuda, Purpose::kShow).value();
  EXPECT_NEAR(plan.devices.at(0).total_bytes(), 40 * kGiB, 2 * kBlockBytes);
  EXPECT_THAT(plan.notices, IsEmpty());
  EXPECT_THAT(choice_.summary, HasSubstr("assumed a GPU"));
}

}  // namespace
}  // namespace cistern
