#pragma once

#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace cistern::cuda {

// A kernel that needs no sum along the row gives each vector a thread, in blocks of this many. So
// even one row keeps several multiprocessors busy.
inline constexpr int kThreadsPerSlice = 256;

inline dim3 SlicesOf(Tensor out) {
  return {static_cast<unsigned>(out.rows),
          static_cast<unsigned>(CeilDiv(out.cols, kThreadsPerSlice * kVectorSize))};
}

inline int SliceThreads(Tensor out) {
  return std::min(kThreadsPerSlice, ThreadsFor(out.cols / kVectorSize));
}

__device__ inline int ColumnInSlice() {
  return ((BlockY() * kThreadsPerSlice) + Thread()) * kVectorSize;
}

}  // namespace cistern::cuda
