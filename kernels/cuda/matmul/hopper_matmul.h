// Products of up to 64 rows on compute capability 9.0.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>

#include "kernels/views.h"

namespace cistern::cuda {

// There is a kernel for up to each of these.
inline constexpr std::array kHopperRowCounts = {8, 16, 32, 64};
inline constexpr int kMaxHopperRows = kHopperRowCounts.back();

struct HopperMatMul {
  // Raises the kernels' limit on shared memory. Call it once on each device.
  static cudaError_t Prepare(DType dtype);

  // As MatMulOfFewRows. A process may have only one stream that runs these at a time.
  cudaError_t Launch(cudaStream_t stream, Tensor x, Tensor weight, const float* bias,
                     Tensor out) const;

  decltype(&cuTensorMapEncodeTiled) encode_tensor_map = nullptr;
  int num_multiprocessors = 0;
  float* partials = nullptr;  // 8 MiB, which may hold anything.
};

}  // namespace cistern::cuda
