// The three ways to multiply by a quantised matrix, and the choice between them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/model/memory/cuda_needs.h"
#include "kernels/cuda/matmul/matmul.h"

namespace cistern::cuda {

enum class QuantizedPath : uint8_t {
  kFused,     // Our kernel, which unpacks in registers.
  kUnpacked,  // Slabs of the matrix are rounded to 16 bits, and cuBLAS multiplies those.
  kFp8,       // The rows are rounded to E4M3, and cuBLAS multiplies by the codes as they are.
};

struct QuantizedProducts {
  // The fastest path that may be used, and that cuBLAS has an algorithm for.
  absl::StatusOr<QuantizedPath> PathFor(MatMuls& cublas, const Matrix& weight, Columns out) const;

  // As Multiplier::Run. Overwrites `scratch`.
  absl::Status Run(cudaStream_t stream, MatMuls& cublas, QuantizedPath path, Tensor x,
                   const Matrix& weight, const float* bias, Columns out) const;

  std::span<std::byte> scratch;  // At least CudaBandScratchBytes() for each matrix.
  int max_rows = 0;
  int num_multiprocessors = 0;
  bool batch_invariant = false;
  bool may_fuse = true;
  bool may_use_fp8 = false;
};

// Backend::PackRows for a quantised matrix. The rows pass through `staging`, on the device.
absl::Status PackThrough(cudaStream_t stream, std::span<std::byte> staging,
                         std::span<const std::byte> rows, int first_row, const Matrix& matrix);

}  // namespace cistern::cuda
