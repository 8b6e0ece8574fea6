// The ops that work on one row at a time, as Backend describes them for each row.
#pragma once

#include <span>

#include "kernels/views.h"

namespace cistern::cpu {

// out = x * factor.
void ScaleRow(const float* x, int size, float factor, float* out);

// `delta` may be null, and `out` may be `residual`.
void AddAndNormRow(const float* delta, float* residual, const Norm& norm, float* out);

// out = the sum, in order, of `num_rows` rows that are `stride` apart.
void SumRows(const float* rows, int num_rows, size_t stride, std::span<float> out);

void ActivateRow(Activation activation, std::span<const float> x, std::span<float> out);

void RotaryAnglesRow(int position, std::span<const float> frequencies, float magnitude, float* out);

// The row's key and value go to token `slot` of `block`.
void RopeAndWriteKvRow(std::span<const float> angles, std::span<float> qkv, const KvLayer& kv,
                       BlockId block, int slot);

}  // namespace cistern::cpu
