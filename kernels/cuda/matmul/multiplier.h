#pragma once

#include <optional>
#include <span>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/matmul/hopper_matmul.h"
#include "kernels/cuda/matmul/matmul.h"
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

  // As MatMuls::Run, and adds `bias` unless that is null.
  absl::Status Run(cudaStream_t stream, Tensor x, const Matrix& matrix, const float* bias,
                   Tensor out);

  absl::Status Freeze(cudaStream_t stream) { return cublas_.Freeze(stream); }

 private:
  MatMuls cublas_;
  std::span<std::byte> workspace_;
  bool uses_own_kernels_ = false;
  bool rejected_hopper_ = false;
  std::optional<HopperMatMul> hopper_;
};

}  // namespace cistern::cuda
