// NVML's functions for finding what a process has on the GPU.

#include <unistd.h>

#include "kernels/cuda/nvml.h"
#include "tests/gpusim/runtime/device.h"

namespace cistern::gpusim {
namespace {

namespace nvml = cuda::nvml;

int LibraryCall(std::string_view function, absl::FunctionRef<void(Device&)> body) {
  constexpr int kUnknownError = 999;
  return Call(function, body) == cudaSuccess ? nvml::kSuccess : kUnknownError;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() {
  return LibraryCall(__func__, [](Device&) {});
}

int nvmlShutdown() { return nvml::kSuccess; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*pci_bus_id*/, nvml::Device* handle) {
  return LibraryCall(__func__, [&](Device& device) { *handle = &device; });
}

int nvmlDeviceGetComputeRunningProcesses_v3(nvml::Device /*handle*/, unsigned* count,
                                            nvml::Process* processes) {
  return LibraryCall(__func__, [&](Device& device) {
    const auto own = static_cast<unsigned>(getpid());
    processes[0] = {own + 1, device.settings.neighbour_bytes};
    processes[1] = {own, device.counters.device_bytes};
    *count = 2;
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace cistern::gpusim
