#pragma once

#include <string>
#include <vector>

#include "common/capacity.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/quantized/quantized_products.h"

namespace cistern::cuda {

// Multiplies by quantised matrices, on the paths that have given right results on this GPU. Not
// thread-safe.
class QuantizedMatrices {
 public:
  QuantizedMatrices() = default;

  // `scratch` has CudaBandScratchBytes() for each matrix. Nothing is kept in it between products.
  QuantizedMatrices(const Gpu& gpu, const Capacity& capacity, std::span<std::byte> scratch);

  // Call it for each matrix before the first product. It checks the kernels on the first matrix of
  // each kind, and gives up a path that is wrong. Fails if that would leave none.
  absl::Status Admit(cudaStream_t stream, MatMuls& cublas, const Matrix& matrix);

  // As Backend::MatMul. `bias` may be null.
  absl::Status Multiply(cudaStream_t stream, MatMuls& cublas, Tensor x, const Matrix& weight,
                        const float* bias, Columns out) const;

  // One for each path that was given up.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  // All that a check depends on. The span of a matrix that has only one is zero.
  struct Kind {
    friend bool operator==(const Kind&, const Kind&) = default;

    QuantFormat format;
    bool is_reordered;
  };

  QuantizedProducts products_;
  DType dtype_ = DType::kBf16;
  std::vector<Kind> checked_;
  std::vector<std::string> warnings_;
};

}  // namespace cistern::cuda
