// What the threads of a warp or of a block compute together. Every thread must take part, every one
// gets the result, and the order of operations depends only on the size of the block.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/units.h"

namespace cistern::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kMaxWarps = kMaxThreads / kWarpSize;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

// The size of a block that gives each task a thread, as far as it can.
constexpr int ThreadsFor(int num_tasks) {
  return RoundUp(std::clamp(num_tasks, 1, int{kMaxThreads}), kWarpSize);
}

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int NumThreads() { return static_cast<int>(blockDim.x); }
__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ inline int NumWarps() { return static_cast<int>(blockDim.x / kWarpSize); }
__device__ inline int BlockX() { return static_cast<int>(blockIdx.x); }
__device__ inline int BlockY() { return static_cast<int>(blockIdx.y); }

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Ignores NaN.
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Over each run of kLanes neighbours.
template <int kLanes = kWarpSize, typename T, typename Op>
__device__ T WarpReduce(T value, Op op) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// For an `op` to which zero makes no difference.
template <typename T, typename Op>
__device__ T BlockReduce(T value, Op op) {
  __shared__ T of_warp[kMaxWarps];
  value = WarpReduce(value, op);
  if (Lane() == 0) of_warp[Warp()] = value;
  __syncthreads();
  value = Lane() < NumWarps() ? of_warp[Lane()] : T{0};
  __syncthreads();
  return WarpReduce(value, op);
}

// The sum over the threads before this one.
__device__ inline uint64_t SumBefore(uint64_t value) {
  __shared__ uint64_t of_warp[kMaxWarps];
  uint64_t running = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(kAllLanes, running, distance);
    if (Lane() >= distance) running += earlier;
  }
  if (Lane() == kWarpSize - 1) of_warp[Warp()] = running;
  __syncthreads();
  const uint64_t of_earlier_warp = Lane() < Warp() ? of_warp[Lane()] : 0;
  __syncthreads();
  return WarpReduce(of_earlier_warp, Plus()) + running - value;
}

}  // namespace cistern::cuda
