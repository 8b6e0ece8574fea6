#pragma once

#include <cstddef>

#include "kernels/views.h"

namespace cistern::cuda {

// Some neighbouring columns of a tensor: what one band of a matrix, or one slab of it, writes.
// `first`, `count` and the tensor's width are multiples of 8.
struct Columns {
  static constexpr Columns All(Tensor tensor) { return {tensor, 0, tensor.cols}; }

  constexpr std::byte* RowData(ptrdiff_t row) const {
    return whole.data + (((row * whole.cols) + first) * (whole.dtype == DType::kF32 ? 4 : 2));
  }

  // Their size, as a tensor without data.
  constexpr Tensor shape() const { return {nullptr, whole.dtype, whole.rows, count}; }

  Tensor whole;
  int first = 0;
  int count = 0;
};

}  // namespace cistern::cuda
