#include "scheduler/plan/plan_memory.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/memory/device_needs.h"
#include "common/model/memory/worker_memory.h"
#include "common/model/shard.h"
#include "scheduler/plan/byte_size.h"
#include "scheduler/plan/connection_limits.h"
#include "scheduler/plan/grammar_room.h"
#include "scheduler/plan/weight_formats.h"

namespace cistern {
namespace {

// With no budget, the pool is the smaller of these.
constexpr int kDefaultPoolTokens = 32768;
constexpr int64_t kDefaultPoolBytes = kGiB;

// What a GPU that drives a display keeps free by default, for the windows that open later.
constexpr int64_t kDisplayBytes = 1536 * kMiB;

constexpr int kMinContextTokens = 256;
constexpr int kMaxPoolTokens = 1 << 30;

// If the budget cannot hold a context of this length, the limits on clients are cut.
constexpr int kUsefulContextTokens = 8192;
constexpr int kMinLimitsPercent = 25;

// The smallest limit on a cgroup that leaves this budget.
int64_t LimitMiBFor(int64_t budget_bytes) {
  int64_t limit_mib = budget_bytes / kMiB;
  while (BudgetWithin(limit_mib * kMiB) < budget_bytes) ++limit_mib;
  return limit_mib;
}

int DefaultPoolBlocks(const ModelSpec& spec, const SizingFlags& flags) {
  const int64_t affordable = kDefaultPoolBytes / KvBlockBytes(spec, flags.kv_format);
  return static_cast<int>(std::min<int64_t>(BlocksFor(kDefaultPoolTokens), affordable));
}

absl::StatusOr<std::vector<ModelLayout>> ShardsOf(const ModelLayout& model, int num_ranks,
                                                  const Machine& machine) {
  std::vector<ModelLayout> shards;
  for (int rank = 0; rank < num_ranks; ++rank) {
    ASSIGN_OR_RETURN(ModelLayout shard, ShardOf(model, rank, num_ranks));
    RETURN_IF_ERROR(NeedsOf(machine.device()).CheckRuns(shard.spec));
    shards.push_back(std::move(shard));
  }
  return shards;
}

MemoryAccount FullestGpu(const MemoryPlan& plan) {
  return std::ranges::max(plan.devices, {}, &MemoryAccount::total_bytes);
}

// The largest number of blocks from `least` to `most` that `fits`. `least` must fit.
int MostBlocks(int least, int most, const auto& fits) {
  const auto sizes = std::views::iota(least, std::max(least, most) + 1);
  return least + static_cast<int>(std::ranges::partition_point(sizes, fits) - sizes.begin()) - 1;
}

// "weights 256.6 + kv_cache 5.6 + ... = 390.2 MiB"
std::string SumOf(const MemoryAccount& account) {
  std::string sum;
  for (const MemoryPart& part : account.parts) {
    sum += fmt::format("{}{} {:.1f}", sum.empty() ? "" : " + ", part.name,
                       static_cast<double>(part.bytes) / kMiB);
  }
  return fmt::format("{} = {}", sum, FormatMiB(account.total_bytes()));
}

struct Budget {
  int64_t bytes = 0;
  std::string_view source;  // Names the budget in messages.
  std::string_view flag;    // The flag that raises it. Empty for a cgroup's budget.
};

std::optional<Budget> HostBudget(const SizingFlags& flags, const Machine& machine) {
  if (flags.memory_bytes) return Budget{*flags.memory_bytes, "--memory", "--memory"};
  if (!machine.cgroup_bytes) return std::nullopt;
  return Budget{BudgetWithin(*machine.cgroup_bytes), "the cgroup's budget"};
}

// How much GPU memory the default budget leaves free: for a display, or for the host if the two
// share their memory. It leaves less if the model would otherwise have no useful context.
int64_t BytesToLeave(const Gpu& gpu, const Planner& planner) {
  const MemoryPlan least = planner.WithBlocks(planner.LeastBlocks(kUsefulContextTokens));
  const int64_t spare = std::max<int64_t>(0, gpu.available_bytes - FullestGpu(least).total_bytes());
  if (gpu.shares_host_memory) return spare / 2;
  return gpu.drives_display ? std::min(spare, kDisplayBytes) : 0;
}

Budget GpuBudget(const SizingFlags& flags, const Gpu& gpu, const Planner& planner) {
  if (flags.gpu_memory_bytes) return {*flags.gpu_memory_bytes, "--gpu-memory", "--gpu-memory"};
  const bool one_budget = gpu.shares_host_memory && flags.memory_bytes;
  return {gpu.available_bytes - (one_budget ? 0 : BytesToLeave(gpu, planner)),
          "the GPU's free memory", "--gpu-memory"};
}

// `smallest` is from the plan with the fewest blocks.
absl::Status CheckBudget(const Budget& budget, const MemoryAccount& smallest, int num_blocks,
                         const SizingFlags& flags) {
  if (smallest.total_bytes() <= budget.bytes) return absl::OkStatus();
  const char* other_way = "";
  if (flags.grammar_bytes > 0) other_way = ", or lower --grammar-memory";
  if (flags.max_model_len) other_way = ", or lower --max-model-len";
  if (flags.kv_cache_tokens) other_way = ", or lower --kv-cache-tokens";
  const std::string enough =
      budget.flag.empty()
          ? fmt::format("that of a memory limit of {}MiB", LimitMiBFor(smallest.total_bytes()))
          : fmt::format("{} {}MiB", budget.flag, CeilDiv(smallest.total_bytes(), kMiB));
  return absl::FailedPreconditionError(fmt::format(
      "{} of {} is too small: with a pool of {} tokens, {}. The smallest budget that works is {}{}",
      budget.source, FormatMiB(budget.bytes), num_blocks * kBlockSize, SumOf(smallest), enough,
      other_way));
}

absl::StatusOr<int> MostBlocksOnGpu(const Budget& budget, int most, const Planner& planner,
                                    const SizingFlags& flags) {
  const int least = planner.LeastBlocks(kMinContextTokens);
  RETURN_IF_ERROR(CheckBudget(budget, FullestGpu(planner.WithBlocks(least)), least, flags));
  return MostBlocks(least, most, [&](int num_blocks) {
    return FullestGpu(planner.WithBlocks(num_blocks)).total_bytes() <= budget.bytes;
  });
}

// A --memory near the cgroup's limit would leave nothing for socket buffers. So the pool shrinks,
// as far as it can without shortening the context. A plan that is over the limit is not changed,
// and CheckFitsMachine refuses it.
int BlocksLeavingSocketMemory(int num_blocks, int percent, int64_t cgroup_bytes,
                              const Planner& planner) {
  const auto bytes_with = [&](int blocks) {
    return planner.WithBlocks(blocks, percent).host.total_bytes();
  };
  if (bytes_with(num_blocks) > cgroup_bytes) return num_blocks;
  const int least = planner.LeastBlocks(num_blocks * kBlockSize);
  const auto fits = [&](int blocks) { return bytes_with(blocks) <= BudgetWithin(cgroup_bytes); };
  return fits(least) ? MostBlocks(least, num_blocks, fits) : least;
}

// The plan with the largest pool, up to `most` blocks, that the host's budget allows.
absl::StatusOr<MemoryPlan> PlanWithin(const Budget& budget, int most, const Planner& planner,
                                      const SizingFlags& flags, const Machine& machine) {
  const int least = planner.LeastBlocks(kMinContextTokens);
  RETURN_IF_ERROR(
      CheckBudget(budget, planner.WithBlocks(least, kMinLimitsPercent).host, least, flags));

  int percent = 100;
  const auto fits = [&](int num_blocks) {
    return planner.WithBlocks(num_blocks, percent).host.total_bytes() <= budget.bytes;
  };
  const int useful_blocks = std::min(most, planner.LeastBlocks(kUsefulContextTokens));
  while (percent > kMinLimitsPercent && !fits(useful_blocks)) --percent;

  const int affordable = MostBlocks(least, most, fits);
  const bool pool_is_in_cgroup =
      machine.cgroup_bytes && !machine.has_discrete_gpu() && !flags.ranks_are_remote;
  const int num_blocks =
      pool_is_in_cgroup
          ? BlocksLeavingSocketMemory(affordable, percent, *machine.cgroup_bytes, planner)
          : affordable;
  MemoryPlan plan = planner.WithBlocks(num_blocks, percent);
  plan.host.budget_bytes = budget.bytes;
  if (num_blocks < affordable) {
    plan.notices.push_back(
        fmt::format("--memory leaves too little of the cgroup's limit for socket buffers, so the "
                    "pool is lowered from {} tokens",
                    affordable * kBlockSize));
  }
  if (percent < 100) {
    plan.notices.push_back(fmt::format(
        "the budget is tight, so the default limits on bodies, request memory, connections and "
        "calls are cut to {}%",
        percent));
  }
  if (machine.has_discrete_gpu() && affordable < most) {
    plan.notices.push_back(fmt::format(
        "the GPU has room for {} tokens, but {} leaves the host room to keep track of only {}",
        most * kBlockSize, budget.source, plan.num_kv_cache_tokens()));
  }
  return plan;
}

absl::Status CheckLengths(const ModelSpec& spec, const SizingFlags& flags) {
  if (flags.max_model_len > spec.max_position_embeddings) {
    return Invalid("--max-model-len {} is over the model's context of {} tokens",
                   *flags.max_model_len, spec.max_position_embeddings);
  }
  if (flags.kv_cache_tokens && flags.max_model_len > RoundUp(*flags.kv_cache_tokens, kBlockSize)) {
    return Invalid("--max-model-len {} does not fit in --kv-cache-tokens {}", *flags.max_model_len,
                   *flags.kv_cache_tokens);
  }
  return absl::OkStatus();
}

// If /dev/shm is too small, NCCL fails with no more than "unhandled system error".
absl::Status CheckSharedMemory(const MemoryPlan& plan, const Machine& machine) {
  const int num_ranks = plan.capacity.num_ranks;
  const bool uses_nccl_here = plan.devices.size() > 1 && plan.remote_hosts.empty();
  const int64_t bytes = uses_nccl_here ? num_ranks * kNcclSharedBytes : 0;
  if (bytes <= machine.shm_bytes.value_or(bytes)) return absl::OkStatus();
  return absl::FailedPreconditionError(fmt::format(
      "/dev/shm of {} is too small for NCCL: {} ranks x {} = {}. Enlarge it, as with Docker's "
      "--shm-size {}m",
      FormatMiB(*machine.shm_bytes), num_ranks, FormatMiB(kNcclSharedBytes), FormatMiB(bytes),
      bytes / kMiB));
}

void NoteChangesToContext(const ModelLayout& model, const Planner& planner, MemoryPlan& plan) {
  if (plan.capacity.max_model_len < planner.context_tokens()) {
    plan.notices.push_back(fmt::format(
        "--max-model-len is lowered from the model's {} tokens to the {} that the pool holds",
        planner.context_tokens(), plan.capacity.max_model_len));
  } else if (plan.capacity.max_model_len == model.spec.default_context &&
             model.spec.default_context < model.spec.max_position_embeddings) {
    plan.notices.push_back(fmt::format("with its RoPE scaling, --max-model-len may be up to {}",
                                       model.spec.max_position_embeddings));
  }
}

int64_t LimitOf(const Machine& machine) {
  return machine.cgroup_bytes.value_or(machine.physical_bytes);
}

absl::StatusOr<MemoryPlan> PlanPool(const ModelLayout& model,
                                    const std::vector<ModelLayout>& shards, int64_t tokenizer_bytes,
                                    const SizingFlags& flags, const Machine& machine) {
  const Planner planner(model, shards, tokenizer_bytes, flags, machine);
  const std::optional<Budget> host_budget = HostBudget(flags, machine);

  // The flags, the GPU and the host each bound the pool in turn.
  int most = BlocksFor(flags.kv_cache_tokens.value_or(kMaxPoolTokens));
  const bool has_budget = flags.gpu_memory_bytes || (host_budget && !flags.ranks_are_remote);
  if (!machine.has_discrete_gpu() && !has_budget && !flags.kv_cache_tokens) {
    // A GPU's own budget bounds the pool too, so there it may be a whole context.
    const int wanted_tokens = machine.gpu ? planner.context_tokens() : kMinContextTokens;
    most = std::max(planner.LeastBlocks(wanted_tokens), DefaultPoolBlocks(model.spec, flags));
  }
  const Budget gpu_budget = machine.gpu ? GpuBudget(flags, *machine.gpu, planner) : Budget();
  if (machine.gpu) {
    ASSIGN_OR_RETURN(most, MostBlocksOnGpu(gpu_budget, most, planner, flags));
  }
  ASSIGN_OR_RETURN(MemoryPlan plan, host_budget
                                        ? PlanWithin(*host_budget, most, planner, flags, machine)
                                        : planner.WithBlocks(most));
  for (MemoryAccount& device : plan.devices) device.budget_bytes = gpu_budget.bytes;
  if (machine.has_discrete_gpu() && machine.gpu->drives_display && !flags.gpu_memory_bytes) {
    plan.notices.push_back(
        fmt::format("the GPU drives a display, so {} of it stays free unless --gpu-memory is given",
                    FormatMiB(machine.gpu->available_bytes - gpu_budget.bytes)));
  }
  FitConnections(machine, plan);
  NoteChangesToContext(model, planner, plan);
  std::ranges::move(NoticesOnWeights(shards, plan.capacity), std::back_inserter(plan.notices));
  return plan;
}

}  // namespace

absl::StatusOr<MemoryPlan> PlanMemory(const ModelLayout& model, int64_t tokenizer_bytes,
                                      const SizingFlags& flags, const Machine& machine) {
  RETURN_IF_ERROR(CheckLengths(model.spec, flags));
  RETURN_IF_ERROR(CheckQuantization(model, flags));
  ASSIGN_OR_RETURN(const auto shards, ShardsOf(model, flags.num_ranks, machine));
  const auto plan_with = [&](int64_t grammar_bytes) {
    SizingFlags settled = flags;
    settled.grammar_bytes = grammar_bytes;
    return PlanPool(model, shards, tokenizer_bytes, settled, machine);
  };
  return PlanRoomForGrammars(flags.grammar_bytes, model.spec.vocab_size, LimitOf(machine),
                             plan_with);
}

absl::Status CheckFitsMachine(const MemoryPlan& plan, const Machine& machine) {
  for (const MemoryAccount& device : plan.devices) {
    if (device.budget_bytes <= machine.gpu->available_bytes) continue;
    return absl::FailedPreconditionError(fmt::format(
        "--gpu-memory of {} is over the {} that {} has free", FormatMiB(*device.budget_bytes),
        FormatMiB(machine.gpu->available_bytes), machine.gpu->name));
  }
  RETURN_IF_ERROR(CheckSharedMemory(plan, machine));
  const int64_t limit_bytes = LimitOf(machine);
  if (plan.host.total_bytes() <= limit_bytes) return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("the plan is over {} of {}: {}. Lower --memory or --kv-cache-tokens",
                  machine.cgroup_bytes ? "the cgroup's limit" : "this machine's memory",
                  FormatMiB(limit_bytes), SumOf(plan.host)));
}

}  // namespace cistern
