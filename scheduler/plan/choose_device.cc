#include "scheduler/plan/choose_device.h"

#include <algorithm>
#include <vector>

#include "common/model/memory/device_needs.h"
#include "common/model/quantized/quant_policy.h"
#include "scheduler/plan/arithmetic.h"
#include "scheduler/plan/byte_size.h"

namespace cistern {
namespace {

constexpr int64_t kAssumedResidentBytes = 512 * kMiB;
constexpr int kLeastPoolTokens = 256;

DeviceChoice CpuBecause(std::string_view reason) {
  return {.summary = fmt::format("chose the CPU, as {}", reason)};
}

DeviceChoice AssumeGpu(int64_t bytes, std::string_view reason) {
  return {.gpu = Gpu{.available_bytes = bytes,
                     .context_bytes = kMaxContextBytes,
                     .resident_bytes = kAssumedResidentBytes},
          .is_assumed = true,
          .summary =
              fmt::format("assumed a GPU on which CUDA takes {}, and {} more on the host, as {}",
                          FormatMiB(kMaxContextBytes), FormatMiB(kAssumedResidentBytes), reason)};
}

// Another host's GPU cannot be probed, so the flags must describe it.
absl::StatusOr<DeviceChoice> ChooseRemoteDevice(bool may_choose, const SizingFlags& flags) {
  if (may_choose) return CpuBecause("--workers came without --gpu-memory");
  if (!flags.gpu_memory_bytes) return Invalid("--device cuda with --workers needs --gpu-memory");
  RETURN_IF_ERROR(CheckGpuTakesTypes(flags));
  return AssumeGpu(*flags.gpu_memory_bytes, "the workers are remote");
}

// Whether each rank's shard fits on a GPU like the machine's or, if it has no GPU, in `host_bytes`.
bool RanksFit(const ModelLayout& model, SizingFlags flags, Machine machine, int64_t host_bytes) {
  // They are planned as remote ranks, so the budget is only for the scheduler, on one more host.
  flags.ranks_are_remote = true;
  flags.memory_bytes = machine.gpu ? std::nullopt : std::optional(host_bytes);
  machine.cgroup_bytes.reset();
  flags.kv_cache_tokens =
      flags.kv_cache_tokens.value_or(flags.max_model_len.value_or(kLeastPoolTokens));
  const absl::StatusOr<MemoryPlan> plan = PlanMemory(model, /*tokenizer_bytes=*/0, flags, machine);
  if (!plan.ok()) return false;
  return machine.gpu || std::ranges::all_of(plan->remote_hosts, [&](const MemoryAccount& rank) {
           return rank.total_bytes() <= host_bytes;
         });
}

// A sentence to follow a plan's failure to fit. Empty unless more ranks would help.
std::string AdviceOnRanks(const ModelLayout& model, SizingFlags flags, const Machine& machine) {
  if (flags.ranks_are_remote && !machine.gpu) return "";  // Their hosts' sizes are unknown.
  const int64_t host_bytes =
      flags.memory_bytes.value_or(machine.cgroup_bytes.value_or(machine.physical_bytes));
  if (!machine.gpu) flags.num_ranks = 1;  // Local ranks share the host.
  if (RanksFit(model, flags, machine, host_bytes)) return "";
  while (++flags.num_ranks <= kMaxRanks) {
    if (!RanksFit(model, flags, machine, host_bytes)) continue;
    const bool is_local = machine.gpu && !flags.ranks_are_remote;
    return fmt::format(". With {} of this size the model needs at least {} ranks: {}",
                       machine.gpu ? "GPUs" : "hosts", flags.num_ranks,
                       is_local ? fmt::format("--tensor-parallel-size {}", flags.num_ranks)
                                : "give --workers that many addresses");
  }
  return "";
}

// A sentence to follow a plan's failure to fit. It names the most accurate setting with which a
// plan does fit, and is empty if there is none.
std::string AdviceOnFormats(const ModelLayout& model, int64_t tokenizer_bytes,
                            const SizingFlags& asked, const Machine& machine) {
  std::vector<Quantization> choices = {asked.quantization};
  if (!HasQuantizedMatrix(model) && asked.quantization != Quantization::kInt4) {
    if (asked.quantization == Quantization::kNone) choices.push_back(Quantization::kInt8);
    choices.push_back(Quantization::kInt4);
  }
  for (const Quantization quantization : choices) {
    for (const bool shrinks_kv : {false, true}) {
      SizingFlags flags = asked;
      flags.quantization = quantization;
      if (shrinks_kv) flags.kv_format = KvFormat::kInt8;
      if (machine.gpu && !CheckGpuTakesTypes(flags).ok()) continue;
      const absl::StatusOr<MemoryPlan> plan = PlanMemory(model, tokenizer_bytes, flags, machine);
      if (!plan.ok() || !CheckFitsMachine(*plan, machine).ok()) continue;
      const std::string weights = fmt::format(" --quantization {}", NameOf(quantization));
      return fmt::format(". The model fits, with a context of {} tokens, if you give{}{}",
                         plan->capacity.max_model_len,
                         quantization == asked.quantization ? "" : weights,
                         shrinks_kv ? " --kv-cache-dtype int8" : "");
    }
  }
  return "";
}

absl::Status WithAdvice(const absl::Status& failure, const ModelLayout& model,
                        int64_t tokenizer_bytes, const SizingFlags& flags, const Machine& machine) {
  if (!absl::IsFailedPrecondition(failure)) return failure;
  return absl::FailedPreconditionError(fmt::format(
      "{}{}{}{}", MessageOf(failure), AdviceOnFormats(model, tokenizer_bytes, flags, machine),
      AdviceOnRanks(model, flags, machine),
      machine.cgroup_is_throttled
          ? ". The cgroup's limit is its memory.high, over which the kernel slows it down"
          : ""));
}

}  // namespace

absl::StatusOr<DeviceChoice> ChooseDevice(Device asked, const SizingFlags& flags,
                                          const Machine& host, Purpose purpose,
                                          const std::function<absl::StatusOr<Gpu>()>& probe) {
  if (asked == Device::kCpu) return DeviceChoice{.summary = "using the CPU"};
  const bool may_choose = asked == Device::kAuto && !flags.gpu_memory_bytes;
  if (flags.ranks_are_remote) return ChooseRemoteDevice(may_choose, flags);
  // Loading CUDA's libraries, as the probe does, could itself break so small a budget.
  const std::optional<int64_t> limit = flags.memory_bytes ? flags.memory_bytes : host.cgroup_bytes;
  if (may_choose && limit && *limit <= kCudaWarmUpBytes) {
    return CpuBecause(fmt::format("CUDA needs more than {} on the host", FormatMiB(*limit)));
  }

  const absl::Status types = CheckGpuTakesTypes(flags);
  const absl::StatusOr<Gpu> gpu = types.ok() ? probe() : types;
  if (may_choose) {
    if (!gpu.ok()) return CpuBecause(MessageOf(gpu.status()));
    return DeviceChoice{
        .gpu = *gpu,
        .may_fall_back = true,
        .summary = fmt::format("chose the GPU, as {} can run the model and has room", gpu->name)};
  }
  if (gpu.ok()) return DeviceChoice{.gpu = *gpu, .summary = "using the GPU, " + gpu->name};
  if (purpose == Purpose::kShow && flags.gpu_memory_bytes && types.ok()) {
    return AssumeGpu(*flags.gpu_memory_bytes, MessageOf(gpu.status()));
  }
  if (purpose == Purpose::kShow && types.ok()) {
    return absl::Status(gpu.status().code(),
                        fmt::format("--device cuda: {}. To plan for another machine's GPU, give "
                                    "its size, as in --gpu-memory 80GiB",
                                    MessageOf(gpu.status())));
  }
  return WithContext(gpu.status(), asked == Device::kCuda ? "--device cuda" : "--gpu-memory");
}

absl::StatusOr<MemoryPlan> PlanForDevice(const ModelLayout& model, int64_t tokenizer_bytes,
                                         const SizingFlags& flags, const Machine& host,
                                         Purpose purpose, DeviceChoice& choice) {
  const auto plan_for_choice = [&]() -> absl::StatusOr<MemoryPlan> {
    Machine machine = host;
    machine.gpu = choice.gpu;
    const absl::Status dtype = CheckDType(model.spec, flags, machine.device());
    if (!dtype.ok()) return WithContext(dtype, choice.summary);
    absl::StatusOr<MemoryPlan> plan = PlanMemory(model, tokenizer_bytes, flags, machine);
    absl::Status fits = WithAdvice(plan.ok() ? CheckFitsMachine(*plan, machine) : plan.status(),
                                   model, tokenizer_bytes, flags, machine);
    if (fits.ok()) return plan;
    if (!plan.ok() || purpose == Purpose::kRun || choice.may_fall_back) return fits;
    plan->notices.emplace_back(MessageOf(fits));
    return plan;
  };

  if (const absl::Status runs = NeedsOf(DeviceKind::kCuda).CheckRuns(model.spec);
      choice.may_fall_back && !runs.ok()) {
    choice = CpuBecause(MessageOf(runs));
  }
  absl::StatusOr<MemoryPlan> first = plan_for_choice();
  if (!choice.may_fall_back || !absl::IsFailedPrecondition(first.status())) return first;

  choice = CpuBecause("the plan for the GPU does not fit");
  const std::string misfit = fmt::format("the GPU is not used, as {}", MessageOf(first.status()));
  absl::StatusOr<MemoryPlan> second = plan_for_choice();
  if (!second.ok()) return WithContext(second.status(), misfit + ". And on the CPU");
  second->notices.insert(second->notices.begin(), misfit);
  return second;
}

}  // namespace cistern
