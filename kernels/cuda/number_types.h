// Maps Cistern's types and formats to the C++ types that the kernels are instantiated for. Every
// launcher goes through here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdlib>
#include <type_traits>

#include "kernels/views.h"

namespace cistern::cuda {

using Bf16 = __nv_bfloat16;
using F16 = __half;

// For device code that chooses between the two. It does not compile for any other type.
template <typename T>
  requires std::is_same_v<T, F16> || std::is_same_v<T, Bf16>
inline constexpr bool kIsF16 = std::is_same_v<T, F16>;

// Calls `body` with a value of the 16-bit type that `dtype` names, and returns its result.
template <typename Body>
auto With16BitType(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kBf16:
      return body(Bf16());
    case DType::kF16:
      return body(F16());
    case DType::kF32:
      break;
  }
  FailCheck("the type has 16 bits", __FILE__, __LINE__);
}

// A matrix of plain numbers, for the kernels that read weights as they read activations.
inline Tensor AsTensor(const Matrix& matrix) {
  switch (matrix.format) {
    case StorageFormat::kBf16:
      return {matrix.data, DType::kBf16, matrix.rows, matrix.cols};
    case StorageFormat::kF16:
      return {matrix.data, DType::kF16, matrix.rows, matrix.cols};
    case StorageFormat::kF32:
      return {matrix.data, DType::kF32, matrix.rows, matrix.cols};
    case StorageFormat::kQuantized:
      break;
  }
  std::abort();
}

}  // namespace cistern::cuda
