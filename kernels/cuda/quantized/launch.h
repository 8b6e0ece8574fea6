// Launches the kernels for quantised matrices. The caller checks cudaGetLastError.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/batch_plan.h"
#include "kernels/cuda/columns.h"
#include "kernels/peers.h"

namespace cistern::cuda {

// fused_product.cu. It reads the weights once for this many rows.
inline constexpr int kFusedRows = 32;

// Raises a kernel's limit on shared memory. Call it once on each device.
cudaError_t PrepareFusedProduct(DType dtype, CodeType code);

// out = x * transpose(weight) + bias, with the weights' exact values. `x` has the weight's stored
// columns, and `bias` is null or has all of out.whole's. A row's bits depend on no other row, and
// not on their number.
void FusedProduct(cudaStream_t stream, int num_multiprocessors, Tensor x, const Matrix& weight,
                  const float* bias, Columns out);

// packed_rows.cu. `rows` are QuantRows on the device.
void PackQuantRows(cudaStream_t stream, std::span<const std::byte> rows, int first_row,
                   const Matrix& matrix);

// Rounds the matrix's rows from `first_row`, which starts a panel, to the 16-bit type of `out`.
void UnpackRows(cudaStream_t stream, const Matrix& matrix, int first_row, Tensor out);

// As Embed and AddPositions, for a quantised table.
void EmbedQuantized(cudaStream_t stream, const Matrix& table, TokenRange own, const TokenId* tokens,
                    float scale, Tensor out);
void AddQuantizedPositions(cudaStream_t stream, const RowPlace* places, const Matrix& table,
                           Tensor out);

// Column i of `out` is column order[i] of `x`, or zero if that is -1.
void ReorderColumns(cudaStream_t stream, Tensor x, const int* order, Tensor out);

// Rows of E4M3 codes, and the factor that each row's levels are to be multiplied by.
struct Fp8Rows {
  std::byte* codes = nullptr;
  float* scales = nullptr;
};

// A row's largest number gets the largest code. If that is not finite, neither is its scale.
void RoundRowsToFp8(cudaStream_t stream, Tensor x, Fp8Rows out);

// Multiplies each number of `out` by `factor` and by the scales of its row and of the weight's row,
// which has one span, and then adds the bias.
void ScaleFp8Product(cudaStream_t stream, float factor, const float* row_scales,
                     const Matrix& weight, const float* bias, Columns out);

}  // namespace cistern::cuda
