// The runtime's functions for devices and errors.

#include <algorithm>
#include <cstdio>
#include <utility>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/runtime/api.h"

namespace cistern::gpusim {
namespace {

struct ThreadState {
  cudaError_t last_error = cudaSuccess;
  int device = 0;
};

ThreadState& ThisThread() {
  thread_local ThreadState state;
  return state;
}

struct ErrorEntry {
  cudaError_t error;
  const char* name;
  const char* text;
};

#define ENTRY(error, text) {error, #error, text}
constexpr ErrorEntry kErrors[] = {
    ENTRY(cudaSuccess, "no error"),
    ENTRY(cudaErrorInvalidValue, "invalid argument"),
    ENTRY(cudaErrorMemoryAllocation, "out of memory"),
    ENTRY(cudaErrorInitializationError, "initialization error"),
    ENTRY(cudaErrorInvalidConfiguration, "invalid configuration argument"),
    ENTRY(cudaErrorInvalidDeviceFunction, "invalid device function"),
    ENTRY(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ENTRY(cudaErrorInvalidDevice, "invalid device ordinal"),
    ENTRY(cudaErrorNoKernelImageForDevice, "no kernel image is available"),
    ENTRY(cudaErrorInvalidPtx, "invalid PTX"),
    ENTRY(cudaErrorOperatingSystem, "OS call failed"),
    ENTRY(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    ENTRY(cudaErrorIllegalState, "the operation cannot be performed in the present state"),
    ENTRY(cudaErrorNotReady, "device not ready"),
    ENTRY(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
    ENTRY(cudaErrorLaunchOutOfResources, "too many resources requested for launch"),
    ENTRY(cudaErrorIllegalInstruction, "an illegal instruction was encountered"),
    ENTRY(cudaErrorMisalignedAddress, "misaligned address"),
    ENTRY(cudaErrorLaunchFailure, "unspecified launch failure"),
    ENTRY(cudaErrorNotSupported, "operation not supported"),
    ENTRY(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"),
    ENTRY(cudaErrorStreamCaptureImplicit, "the legacy stream would depend on a capturing one"),
    ENTRY(cudaErrorStreamCaptureWrongThread, "the capture was begun by another thread"),
    ENTRY(cudaErrorUnknown, "unknown error"),
};
#undef ENTRY

ErrorEntry Describe(cudaError_t error) {
  for (const ErrorEntry& entry : kErrors) {
    if (entry.error == error) return entry;
  }
  return {error, "unrecognized error code", "unrecognized error code"};
}

void CheckOrdinal(const Device& device, int ordinal) {
  if (ordinal < 0 || ordinal >= device.settings.num_devices) throw Refusal(cudaErrorInvalidDevice);
}

cudaDeviceProp Properties(const Device& device, int ordinal) {
  CheckOrdinal(device, ordinal);
  cudaDeviceProp properties = {};
  std::snprintf(properties.name, sizeof(properties.name), "gpusim");
  properties.major = 8;
  properties.minor = device.settings.has_fp8 ? 9 : 6;
  properties.totalGlobalMem = device.settings.memory_bytes;
  properties.multiProcessorCount = 16;
  properties.warpSize = kWarpSize;
  properties.maxThreadsPerBlock = kMaxThreadsPerBlock;
  properties.maxThreadsPerMultiProcessor = 1536;
  std::copy(kMaxBlock.begin(), kMaxBlock.end(), properties.maxThreadsDim);
  std::copy(kMaxGrid.begin(), kMaxGrid.end(), properties.maxGridSize);
  properties.regsPerBlock = properties.regsPerMultiprocessor = kRegistersPerBlock;
  properties.sharedMemPerBlock = kDefaultSharedBytes;
  properties.sharedMemPerBlockOptin = kMaxSharedBytes;
  properties.sharedMemPerMultiprocessor = kMaxSharedBytes + 1024;
  properties.l2CacheSize = 4 << 20;
  properties.memoryBusWidth = 256;
  properties.unifiedAddressing = 1;
  properties.pciBusID = ordinal;
  properties.integrated = device.settings.integrated ? 1 : 0;
  return properties;
}

int Attribute(const cudaDeviceProp& properties, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return properties.major;
    case cudaDevAttrComputeCapabilityMinor:
      return properties.minor;
    case cudaDevAttrMultiProcessorCount:
      return properties.multiProcessorCount;
    case cudaDevAttrWarpSize:
      return properties.warpSize;
    case cudaDevAttrMaxThreadsPerBlock:
      return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return properties.sharedMemPerMultiprocessor;
    case cudaDevAttrL2CacheSize:
      return properties.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth:
      return properties.memoryBusWidth;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
      return 1'000'000;  // In kHz.
    default:
      Unsupported("device attribute ", static_cast<int>(attribute));
  }
}

}  // namespace

cudaError_t RuntimeCall(std::string_view function, absl::FunctionRef<void(Device&)> body) {
  const cudaError_t error = Call(function, body);
  if (error != cudaSuccess && error != cudaErrorNotReady) ThisThread().last_error = error;
  return error;
}

const char* ErrorName(cudaError_t error) { return Describe(error).name; }
const char* ErrorText(cudaError_t error) { return Describe(error).text; }

// The functions' names are NVIDIA's, and their parameters' are ours.
// NOLINTBEGIN(*-inconsistent-declaration-*, *-identifier-naming)
extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return RuntimeCall(__func__, [&](Device& device) { *count = device.settings.num_devices; });
}

cudaError_t cudaSetDevice(int ordinal) {
  return RuntimeCall(__func__, [&](Device& device) {
    CheckOrdinal(device, ordinal);
    ThisThread().device = ordinal;
  });
}

cudaError_t cudaGetDevice(int* ordinal) {
  return RuntimeCall(__func__, [&](Device&) { *ordinal = ThisThread().device; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  return RuntimeCall(__func__, [&](Device& device) { *properties = Properties(device, ordinal); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  return RuntimeCall(__func__, [&](Device& device) {
    const cudaDeviceProp properties = Properties(device, ordinal);
    *value = attribute == cudaDevAttrKernelExecTimeout ? (device.settings.drives_display ? 1 : 0)
                                                       : Attribute(properties, attribute);
  });
}

// The versions are known even without a device.
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  const cudaError_t error = Call(__func__, [](Device&) {});
  return error == cudaErrorNoDevice ? cudaSuccess : error;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  const cudaError_t error = Call(__func__, [](Device&) {});
  return error == cudaErrorNoDevice ? cudaSuccess : error;
}

cudaError_t cudaDeviceReset() {
  ResetDevice();
  ThisThread() = {};
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() {
  const cudaError_t sticky = StickyError();
  return sticky == cudaSuccess ? ThisThread().last_error : sticky;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  ThisThread().last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) { return ErrorName(error); }
const char* cudaGetErrorString(cudaError_t error) { return ErrorText(error); }

}  // extern "C"
// NOLINTEND(*-inconsistent-declaration-*, *-identifier-naming)

}  // namespace cistern::gpusim
