#pragma once

#include <optional>
#include <span>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/matmul/hopper_matmul.h"
#include "kernels/cuda/matmul/matmul.h"
#include "kernels/cuda/quantized/quantized_matrices.h"
#include "kernels/cuda/staging.h"

namespace cistern::cuda {

// Gives each product to the kernel that is fastest for its number of rows. Not thread-safe.
class Multiplier {
 public:
  // At first every product goes to cuBLAS.
  static absl::StatusOr<Multiplier> Open(std::span<std::byte> workspace, bool batch_invariant);

  // Sends products of few rows to Cistern's kernels, which add in another order than cuBLAS's.
  // Hopper's is first tried on a small product, which overwrites the workspace and a MiB of
  // `pinned`.
  absl::Status UseOwnKernels(cudaStream_t stream, const Gpu& gpu, DType dtype,
                             std::span<std::byte> pinned);

  // Whether UseOwnKernels tried Hopper's kernel and got wrong results, so that it is not used.
  bool rejected_hopper() const { return rejected_hopper_; }

  // Call it before packing a quantised matrix.
  void UseForQuantized(const QuantizedMatrices& quantized) { quantized_ = quantized; }
  const QuantizedMatrices& quantized() const { return quantized_; }

  // As Backend::PackRows, for a quantised matrix. Overwrites the workspace.
  absl::Status PackQuantized(cudaStream_t stream, std::span<const std::byte> rows, int first_row,
                             const Matrix& matrix);

  // As Backend::MatMul. `bias` may be null, and `out` may be f32 if it is.
  absl::Status Run(cudaStream_t stream, Tensor x, const Matrix& matrix, const float* bias,
                   Tensor out);

  absl::Status Freeze(cudaStream_t stream) { return cublas_.Freeze(stream); }

 private:
  MatMuls cublas_;
  std::span<std::byte> workspace_;
  bool uses_own_kernels_ = false;
  bool rejected_hopper_ = false;
  std::optional<HopperMatMul> hopper_;
  QuantizedMatrices quantized_;
};

}  // namespace cistern::cuda
