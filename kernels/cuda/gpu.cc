#include "kernels/cuda/gpu.h"

#include "kernels/cuda/calls.h"

namespace cistern::cuda {
namespace {

constexpr int kMinComputeMajor = 8;

absl::Status CheckDriver() {
  int version = 0;
  RETURN_IF_ERROR(Check(cudaDriverGetVersion(&version), "asking for the driver's version"));
  if (version == 0) return absl::FailedPreconditionError("no NVIDIA driver is installed");
  if (version / 1000 < CUDART_VERSION / 1000) {
    return absl::FailedPreconditionError(
        fmt::format("the NVIDIA driver is for CUDA {}.{}, and this build needs {}", version / 1000,
                    version % 1000 / 10, CUDART_VERSION / 1000));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Gpu> OpenGpu(int ordinal) {
  RETURN_IF_ERROR(CheckDriver());
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaErrorNoDevice) {
    RETURN_IF_ERROR(Check(error, "looking for GPUs"));
  }
  if (count == 0) return absl::FailedPreconditionError("no GPU is visible");
  if (ordinal >= count) {
    return absl::FailedPreconditionError(
        fmt::format("there is no GPU {}: the number visible is {}", ordinal, count));
  }

  cudaDeviceProp properties{};
  RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, ordinal), "describing the GPU"));
  // The driver limits how long a kernel may run only where a display waits for the GPU.
  int has_time_limit = 0;
  RETURN_IF_ERROR(
      Check(cudaDeviceGetAttribute(&has_time_limit, cudaDevAttrKernelExecTimeout, ordinal),
            "describing the GPU"));
  Gpu gpu{.name = properties.name,
          .pci_bus_id = fmt::format("{:08x}:{:02x}:{:02x}.0", properties.pciDomainID,
                                    properties.pciBusID, properties.pciDeviceID),
          .compute_capability = (10 * properties.major) + properties.minor,
          .num_multiprocessors = properties.multiProcessorCount,
          .shares_host_memory = properties.integrated != 0,
          .drives_display = has_time_limit != 0,
          .total_bytes = static_cast<int64_t>(properties.totalGlobalMem)};
  if (properties.major < kMinComputeMajor) {
    return absl::FailedPreconditionError(
        fmt::format("the {} has compute capability {}.{}, and the kernels need {}.0", gpu.name,
                    properties.major, properties.minor, kMinComputeMajor));
  }
  RETURN_IF_ERROR(Check(cudaSetDevice(ordinal), "opening the GPU"));
  ASSIGN_OR_RETURN(gpu.free_bytes, FreeBytes());
  return gpu;
}

absl::StatusOr<int64_t> FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory"));
  return static_cast<int64_t>(free);
}

}  // namespace cistern::cuda
