#pragma once

#include "kernels/cuda/quantized/quantized_products.h"

namespace cistern::cuda {

// What gave the host's results. A path that was not tried counts as right.
struct QuantizedVerdict {
  bool look_up = true;
  bool unpacked = true;
  bool fused = true;
  bool fp8 = true;
};

// Packs a small random matrix with the format of `like`, looks its rows up, and multiplies by it on
// each path that `products` could take for `like`, into 16 bits and into f32. The host's reference
// is Dequantize(), and sums in f64. Overwrites the first kMinCudaBandScratchBytes of the products'
// scratch.
absl::StatusOr<QuantizedVerdict> CheckQuantized(cudaStream_t stream, MatMuls& cublas,
                                                QuantizedProducts products, DType dtype,
                                                const Matrix& like);

}  // namespace cistern::cuda
