// Weight matrices: their packed layout, and products with them.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/cpu/float_tensor.h"
#include "kernels/cpu/matmul/matrix_kernel.h"
#include "kernels/cpu/workspace.h"
#include "kernels/peers.h"

namespace cistern::cpu {

// As in Backend.
void PackRows(Workspace& workspace, std::span<const std::byte> rows, int first_row,
              const Matrix& matrix);

// This rank's contribution to Backend::Embed. A token outside `own` gets zeros.
void Embed(Workspace& workspace, const Matrix& table, TokenRange own,
           std::span<const TokenId> tokens, float scale, FloatTensor out);

// As in Backend.
void AddPositions(Workspace& workspace, Batch batch, const Matrix& table, FloatTensor residual);

// Backend's MatMul. Rows of `out` may be longer than the weight has outputs.
void MatMul(Workspace& workspace, FloatTensor x, const Matrix& weight, std::span<const float> bias,
            FloatTensor out, bool is_head = false);

// Computes a slice with MatMul's bits, on the calling thread. Any multiple of kMatrixRowAlignment
// starts a panel. `scratch` has at least kMinProductScratchBytes.
void MatMulSlice(const KernelChoice& kernels, const ProductSlice& slice, const Matrix& weight,
                 std::span<float> scratch);

}  // namespace cistern::cpu
