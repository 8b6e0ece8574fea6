// Lets a kernel start while the ones before it still run, which GPUs from Hopper on can do. A step
// that decodes is hundreds of short kernels, and each would otherwise start on an idle GPU.
//
// Such a kernel may read weights and the step's lists at once. It must call AwaitEarlierKernels
// before it reads anything else or writes anything, and at least one of its threads must call it.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace cistern::cuda {

// Whether the code that this GPU runs was compiled with the instructions below.
bool KernelsCanOverlap();

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
};

// A kernel gets only 48 KiB of shared memory by default.
template <typename Kernel>
cudaError_t AllowSharedBytes(Kernel* kernel, int shared_bytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
}

// The block's shared memory, of the launch's `shared_bytes`.
template <typename Memory>
__device__ Memory& SharedAs() {
  // NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): it is the block's own.
  extern __shared__ __align__(1024) std::byte shared_memory[];
  return *reinterpret_cast<Memory*>(shared_memory);
}

// The caller checks cudaGetLastError.
template <typename... Parameters, typename... Arguments>
void LaunchEarly(cudaStream_t stream, const LaunchShape& shape, void (*kernel)(Parameters...),
                 const Arguments&... arguments) {
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = stream,
                                     .attrs = &early,
                                     .numAttrs = KernelsCanOverlap() ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Then lets the next kernel start, once every block of this one has passed here or ended. Any
// sooner, its blocks would crowd onto the few multiprocessors that were free.
__device__ inline void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The same, for a short kernel that a product follows. Only one block of Hopper's product fits on a
// multiprocessor, so there it may start at once, and fetch weights as the product before it ends.
__device__ inline void AwaitEarlierKernelsBeforeProduct() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  AwaitEarlierKernels();
}

// Brings memory into the L2 cache meanwhile. Any memory will do, as nothing is read from it yet.
// The address and the size are multiples of 16.
__device__ inline void Prefetch([[maybe_unused]] const void* memory,
                                [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(memory)),
               "r"(bytes));
#endif
}

}  // namespace cistern::cuda
