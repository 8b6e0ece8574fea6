#include <sys/resource.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "common/rpc/worker_address.h"
#include "kernels/cuda/cuda_arena.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/probe.h"
#include "worker/service/worker_main.h"

namespace cistern {
namespace {

// Prints what the scheduler needs to plan for this GPU, which it cannot see itself.
absl::Status Probe(int ordinal) {
  ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::TryGpu(ordinal));
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const nlohmann::json report = {{"name", gpu.name},
                                 {"free_bytes", gpu.free_bytes},
                                 {"total_bytes", gpu.total_bytes},
                                 {"shares_host_memory", gpu.shares_host_memory},
                                 {"drives_display", gpu.drives_display},
                                 {"resident_bytes", usage.ru_maxrss * kKiB}};
  fmt::print("{}\n", report.dump());
  return absl::OkStatus();
}

Device CudaDevice(const WorkerFlags& flags) {
  // Otherwise NCCL connects, and allocates, at a collective's first use.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/1);
  // Otherwise a graph hands peers and network cards the very pages that Sleep replaces.
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/1);
  if (IsUnixAddress(flags.listen) && flags.collective_host.empty()) {
    setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  }
  const int ordinal = flags.gpu;
  return {.kind = DeviceKind::kCuda,
          .name = fmt::format("cuda:{}", ordinal),
          .make_arena = std::bind_front(MakeCudaArena, ordinal),
          .make_backend = std::bind_front(MakeCudaBackend, ordinal)};
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  return cistern::WorkerMain(
      {argv, static_cast<size_t>(argc)},
      {.name = "cistern-worker-cuda", .make_device = cistern::CudaDevice, .probe = cistern::Probe});
}
