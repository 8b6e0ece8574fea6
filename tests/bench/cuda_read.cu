#include "tests/bench/cuda_read.h"

namespace cistern::cuda {
namespace {

constexpr unsigned kThreads = 512;
constexpr unsigned kLoads = 8;

// The store keeps the loads from being optimised away, and all but never happens.
__global__ void ReadWords(uint4* words) {
  uint4* own = words + (size_t{blockIdx.x} * kThreads * kLoads) + threadIdx.x;
  unsigned mixed = 0;
#pragma unroll
  for (size_t i = 0; i < kLoads; ++i) {
    const uint4 word = own[i * kThreads];
    mixed ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (mixed == 1) own->x = 0;
}

}  // namespace

void ReadAll(cudaStream_t stream, std::span<std::byte> memory) {
  const size_t num_blocks = memory.size() / (sizeof(uint4) * kThreads * kLoads);
  ReadWords<<<num_blocks, kThreads, 0, stream>>>(reinterpret_cast<uint4*>(memory.data()));
}

}  // namespace cistern::cuda
