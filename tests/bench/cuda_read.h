#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

namespace cistern::cuda {

// Queues a kernel that does nothing but read this device memory, a multiple of 64 KiB.
void ReadAll(cudaStream_t stream, std::span<std::byte> memory);

}  // namespace cistern::cuda
