#pragma once

#include <library_types.h>

#include <cstdint>

#include "tests/gpusim/machine/global_memory.h"

namespace cistern::gpusim {

// A column-major matrix.
struct Layout {
  bool operator==(const Layout&) const = default;
  int element_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_8F_E4M3 ? 1 : 2; }
  uint64_t stride_bytes() const { return leading_dimension * element_bytes(); }

  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading_dimension;
};

struct Matrix {
  Layout layout;
  uint64_t address;
};

// The order in which the terms of a dot product are added.
struct Summation {
  int splits = 1;  // Parts that are summed apart, and then together.
  bool backwards = false;
};

// D = alpha * transpose(A) * B in single precision. Given the order of summation, an element
// depends only on its own columns of A and B.
void Multiply(GlobalMemory& memory, float alpha, const Matrix& a, const Matrix& b, const Matrix& d,
              Summation summation);

}  // namespace cistern::gpusim
