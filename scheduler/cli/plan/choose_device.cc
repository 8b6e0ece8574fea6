#include "scheduler/cli/plan/choose_device.h"

#include "common/model/cuda_memory.h"
#include "scheduler/cli/plan/arithmetic.h"
#include "scheduler/cli/plan/byte_size.h"

namespace cistern {
namespace {

constexpr int64_t kAssumedResidentBytes = 512 * kMiB;

DeviceChoice CpuBecause(std::string_view reason) {
  return {.summary = fmt::format("chose the CPU, as {}", reason)};
}

DeviceChoice AssumeGpu(int64_t bytes, std::string_view reason) {
  return {.gpu = Gpu{.available_bytes = bytes,
                     .context_bytes = kMaxContextBytes,
                     .resident_bytes = kAssumedResidentBytes},
          .summary =
              fmt::format("assumed a GPU on which CUDA takes {}, and {} more on the host, as {}",
                          FormatMiB(kMaxContextBytes), FormatMiB(kAssumedResidentBytes), reason)};
}

// Another host's GPU cannot be probed, so the flags must describe it.
absl::StatusOr<DeviceChoice> ChooseRemoteDevice(bool is_open, const SizingFlags& flags) {
  if (is_open) return CpuBecause("--workers came without --gpu-memory");
  if (!flags.gpu_memory_bytes) return Invalid("--device cuda with --workers needs --gpu-memory");
  RETURN_IF_ERROR(CheckGpuTakesTypes(flags));
  return AssumeGpu(*flags.gpu_memory_bytes, "the workers are remote");
}

}  // namespace

absl::StatusOr<DeviceChoice> ChooseDevice(Device asked, const SizingFlags& flags,
                                          const Machine& host, Purpose purpose,
                                          const std::function<absl::StatusOr<Gpu>()>& probe) {
  if (asked == Device::kCpu) return DeviceChoice{.summary = "using the CPU"};
  const bool is_open = asked == Device::kAuto && !flags.gpu_memory_bytes;
  if (flags.ranks_are_remote) return ChooseRemoteDevice(is_open, flags);
  // Loading CUDA's libraries, as the probe does, could itself break so small a budget.
  const std::optional<int64_t> limit = flags.memory_bytes ? flags.memory_bytes : host.cgroup_bytes;
  if (is_open && limit && *limit <= kCudaWarmUpBytes) {
    return CpuBecause(fmt::format("CUDA needs more than {} on the host", FormatMiB(*limit)));
  }

  const absl::Status types = CheckGpuTakesTypes(flags);
  const absl::StatusOr<Gpu> gpu = types.ok() ? probe() : types;
  if (is_open) {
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
  return WithContext(gpu.status(), asked == Device::kCuda ? "--device cuda" : "--gpu-memory");
}

absl::StatusOr<MemoryPlan> PlanForDevice(const ModelLayout& model, int64_t tokenizer_bytes,
                                         const SizingFlags& flags, const Machine& host,
                                         Purpose purpose, DeviceChoice& choice) {
  const auto plan_for_choice = [&]() -> absl::StatusOr<MemoryPlan> {
    const absl::Status dtype =
        CheckDType(model.spec, flags, choice.gpu ? DeviceKind::kCuda : DeviceKind::kCpu);
    if (!dtype.ok()) return WithContext(dtype, choice.summary);
    Machine machine = host;
    machine.gpu = choice.gpu;
    ASSIGN_OR_RETURN(MemoryPlan plan, PlanMemory(model, tokenizer_bytes, flags, machine));
    absl::Status fits = CheckFitsMachine(plan, machine);
    if (fits.ok()) return plan;
    if (purpose == Purpose::kRun || choice.may_fall_back) return fits;
    plan.notices.emplace_back(MessageOf(fits));
    return plan;
  };

  if (const absl::Status runs = CheckCudaRuns(model.spec); choice.may_fall_back && !runs.ok()) {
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
