#include "kernels/cuda/library_memory.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <span>

#include "common/os/system_limits.h"
#include "kernels/cuda/nvml.h"
#include "kernels/cuda/shared_library.h"

namespace cistern::cuda {
namespace {

constexpr unsigned kMaxProcesses = 256;

// CUDA itself can only say how much of the whole GPU is free.
absl::StatusOr<int64_t> AskNvmlForOwnBytes(const Gpu& gpu) {
  ASSIGN_OR_RETURN(const SharedLibrary library, SharedLibrary::Open("libnvidia-ml.so.1"));
  nvml::Init* init = nullptr;
  nvml::Shutdown* shutdown = nullptr;
  nvml::FindDevice* find_device = nullptr;
  nvml::ListProcesses* list_processes = nullptr;
  RETURN_IF_ERROR(library.Find("nvmlInit_v2", init));
  RETURN_IF_ERROR(library.Find("nvmlShutdown", shutdown));
  RETURN_IF_ERROR(library.Find("nvmlDeviceGetHandleByPciBusId_v2", find_device));
  RETURN_IF_ERROR(library.Find("nvmlDeviceGetComputeRunningProcesses_v3", list_processes));

  if (init() != nvml::kSuccess) return absl::UnavailableError("NVML does not start");
  nvml::Device device = nullptr;
  std::array<nvml::Process, kMaxProcesses> processes{};
  unsigned count = kMaxProcesses;
  const bool listed = find_device(gpu.pci_bus_id.c_str(), &device) == nvml::kSuccess &&
                      list_processes(device, &count, processes.data()) == nvml::kSuccess;
  shutdown();
  for (const nvml::Process& process : std::span(processes).first(listed ? count : 0)) {
    if (process.pid != static_cast<unsigned>(getpid()) || process.bytes == nvml::kUnknown) continue;
    return static_cast<int64_t>(process.bytes);
  }
  return absl::NotFoundError("NVML does not list this process");
}

std::string Excess(int64_t bytes, int64_t planned_bytes, std::string_view where,
                   std::string_view flag) {
  return fmt::format(
      "CUDA's libraries took {} MiB {} as they warmed up, and the plan allows {}: raise {}",
      CeilDiv(bytes, kMiB), where, planned_bytes / kMiB, flag);
}

}  // namespace

absl::StatusOr<MemoryUse> MeasureMemoryUse(const Gpu& gpu) {
  MemoryUse use;
  if (const absl::StatusOr<int64_t> own = AskNvmlForOwnBytes(gpu); own.ok()) {
    use.own_gpu_bytes = *own;
  }
  ASSIGN_OR_RETURN(const int64_t free_bytes, FreeBytes());
  use.whole_gpu_bytes = gpu.total_bytes - free_bytes;
  use.host_bytes = ResidentBytes(getpid());
  return use;
}

absl::StatusOr<LibraryMemory> CheckGrowth(const MemoryUse& before, const MemoryUse& after,
                                          int64_t pinned_bytes, const CudaOptions& plan) {
  const bool is_own = before.own_gpu_bytes && after.own_gpu_bytes;
  LibraryMemory taken = {
      .gpu_bytes = std::max<int64_t>(0, is_own ? *after.own_gpu_bytes - *before.own_gpu_bytes
                                               : after.whole_gpu_bytes - before.whole_gpu_bytes),
      .host_bytes = std::max<int64_t>(0, after.host_bytes - before.host_bytes - pinned_bytes)};
  if (taken.gpu_bytes > plan.library_bytes) {
    const std::string excess =
        Excess(taken.gpu_bytes, plan.library_bytes, "on the GPU", "--gpu-library-memory");
    if (is_own) return absl::ResourceExhaustedError(excess);
    taken.warnings.push_back("unless it was another process, which the driver does not say here, " +
                             excess);
  }
  if (taken.host_bytes > plan.host_library_bytes) {
    const std::string excess =
        Excess(taken.host_bytes, plan.host_library_bytes, "on the host", "--host-library-memory");
    if (plan.host_is_bounded) return absl::ResourceExhaustedError(excess);
    taken.warnings.push_back(excess);
  }
  return taken;
}

}  // namespace cistern::cuda
