// The runtime's functions for streams, graphs and launches.

#include <bit>
#include <map>
#include <utility>
#include <vector>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/runtime/api.h"

namespace cistern::gpusim {
namespace {

// The arguments between <<< and >>>. A kernel's own arguments may hold another launch.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

std::vector<Configuration>& PendingConfigurations() {
  thread_local std::vector<Configuration> stack;
  return stack;
}

Graph& FindGraph(std::map<uintptr_t, Graph>& graphs, const void* handle) {
  const auto found = graphs.find(AddressOf(handle));
  if (found == graphs.end()) Fail(cudaErrorInvalidValue, "there is no such graph");
  return found->second;
}

uint64_t DeviceBytesOf(const Graph& graph) { return (64 << 10) + graph.size() * (2 << 10); }

cudaGraphExec_t Instantiate(Device& device, cudaGraph_t handle, uint64_t flags) {
  if (flags != 0) Unsupported("flags for a graph");
  const Graph& graph = FindGraph(device.graphs, handle);
  device.streams.CheckMayLoad("a graph");
  device.allocator.Take(DeviceBytesOf(graph));
  device.executable_graphs[device.next_graph_handle] = graph;
  return std::bit_cast<cudaGraphExec_t>(device.next_graph_handle++);
}

}  // namespace

// The functions' names are NVIDIA's, and their parameters' are ours.
// NOLINTBEGIN(*-inconsistent-declaration-*, *-identifier-naming, *-reserved-identifier)
extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return RuntimeCall(__func__,
                     [&](Device& device) { *stream = device.streams.Create(/*blocking=*/true); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return RuntimeCall(__func__, [&](Device& device) {
    *stream = device.streams.Create(/*blocking=*/(flags & cudaStreamNonBlocking) == 0);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return RuntimeCall(__func__, [&](Device& device) { device.streams.Destroy(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return RuntimeCall(__func__, [&](Device& device) {
    device.streams.Wait(stream);
    device.NoteWait();
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (device.streams.IsIdle(stream)) return;
    if (!device.streams.Poll(stream)) throw Refusal(cudaErrorNotReady);
    device.NoteWait();
  });
}

cudaError_t cudaDeviceSynchronize() {
  return RuntimeCall(__func__, [](Device& device) {
    device.streams.WaitForAll();
    device.NoteWait();
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return RuntimeCall(__func__, [&](Device& device) { device.streams.BeginCapture(stream, mode); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return RuntimeCall(__func__, [&](Device& device) {
    *status = device.streams.IsCapturing(stream) ? cudaStreamCaptureStatusActive
                                                 : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  const cudaError_t error = RuntimeCall(__func__, [&](Device& device) {
    device.graphs[device.next_graph_handle] = device.streams.EndCapture(stream);
    *graph = std::bit_cast<cudaGraph_t>(device.next_graph_handle++);
  });
  // The capture ends even if GPUSIM_FAIL makes this call fail.
  if (error != cudaSuccess) Call("", [&](Device& device) { device.streams.EndCapture(stream); });
  return error;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return RuntimeCall(__func__,
                     [&](Device& device) { *executable = Instantiate(device, graph, flags); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return RuntimeCall(__func__,
                     [&](Device& device) { *executable = Instantiate(device, graph, flags); });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return RuntimeCall(__func__, [&](Device& device) {
    FindGraph(device.executable_graphs, executable);
    if (device.streams.IsCapturing(stream)) Unsupported("a graph within a capture");
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (device.streams.IsCapturing(stream)) Unsupported("a graph within a capture");
    for (const Work& work : FindGraph(device.executable_graphs, executable)) {
      device.streams.Enqueue(stream, work);
    }
    device.streams.CheckBacklog(stream);
    ++device.counters.graph_launches;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return RuntimeCall(__func__, [&](Device& device) {
    FindGraph(device.graphs, graph);
    device.graphs.erase(AddressOf(graph));
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return RuntimeCall(__func__, [&](Device& device) {
    device.allocator.Give(DeviceBytesOf(FindGraph(device.executable_graphs, executable)));
    device.executable_graphs.erase(AddressOf(executable));
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
      device.kernels.SetMaxDynamicSharedBytes(function, value);
    } else if (attribute != cudaFuncAttributePreferredSharedMemoryCarveout) {
      Unsupported("function attribute ", static_cast<int>(attribute));
    }
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (device.kernels.IsFirstLaunch(function)) device.streams.CheckMayLoad("a kernel");
    device.streams.Enqueue(
        stream, device.kernels.Prepare(function, {grid.x, grid.y, grid.z},
                                       {block.x, block.y, block.z}, shared_bytes, arguments));
    device.streams.CheckBacklog(stream);
    if (!device.streams.IsCapturing(stream)) ++device.counters.kernel_launches;
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  if (config->numAttrs != 0) {
    return RuntimeCall(__func__, [](Device&) { Unsupported("launch attributes"); });
  }
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  return RuntimeCall(__func__, [&](Device&) { *attributes = {.ptxVersion = 80}; });
}

// The rest is what nvcc's generated code calls, as crt/host_runtime.h declares it. A module's
// handle is its fat binary, and a kernel's is its host function.

void** __cudaRegisterFatBinary(void* fat_binary) { return static_cast<void**>(fat_binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void** module, const char* host_function, char*, const char* name, int,
                            uint3*, uint3*, dim3*, dim3*, int*) {
  RegisterKernel(host_function, static_cast<void*>(module), name);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* host_function) {
  *kernel = host_function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  PendingConfigurations().push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  const Configuration configuration = PendingConfigurations().back();
  PendingConfigurations().pop_back();
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
// NOLINTEND(*-inconsistent-declaration-*, *-identifier-naming, *-reserved-identifier)

}  // namespace cistern::gpusim
