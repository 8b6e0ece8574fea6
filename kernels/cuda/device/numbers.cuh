// Loads and stores of numbers, 16 bytes at a time. Arithmetic is always in f32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/cuda/number_types.h"

namespace cistern::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

template <typename T>
__device__ T* RowOf(const Tensor& tensor, ptrdiff_t row) {
  return reinterpret_cast<T*>(tensor.data) + (row * tensor.cols);
}

// Stores one number of a product, in f32 or T as `out` has it, unless it lies outside `out`.
template <typename T>
__device__ void StoreOutput(float sum, const float* bias, int row, int col, const Tensor& out) {
  if (row >= out.rows || col >= out.cols) return;
  if (bias != nullptr) sum += bias[col];
  if (out.dtype == DType::kF32) {
    RowOf<float>(out, row)[col] = sum;
  } else {
    RowOf<T>(out, row)[col] = T(sum);
  }
}

// Two neighbours in one register, the first in its low half.
template <typename T>
__device__ uint32_t Pack(float first, float second) {
  uint32_t bits = 0;
  if constexpr (kIsF16<T>) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    memcpy(&bits, &pair, sizeof(bits));
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    memcpy(&bits, &pair, sizeof(bits));
  }
  return bits;
}

template <typename T>
__device__ float2 Unpack(uint32_t bits) {
  if constexpr (kIsF16<T>) {
    return {__half2float(__ushort_as_half(bits & 0xFFFFU)),
            __half2float(__ushort_as_half(bits >> 16U))};
  } else {
    return {__uint_as_float(bits << 16U), __uint_as_float(bits & 0xFFFF0000U)};
  }
}

// As many numbers as a thread moves at once. Their address is a multiple of 16.
inline constexpr int kVectorSize = 8;
using Vector = std::array<float, kVectorSize>;

template <typename T>
__device__ Vector UnpackVector(const uint4 bits) {
  const float2 a = Unpack<T>(bits.x);
  const float2 b = Unpack<T>(bits.y);
  const float2 c = Unpack<T>(bits.z);
  const float2 d = Unpack<T>(bits.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <typename T>
__device__ Vector Load(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    const float4 low = reinterpret_cast<const float4*>(from)[0];
    const float4 high = reinterpret_cast<const float4*>(from)[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  } else {
    return UnpackVector<T>(*reinterpret_cast<const uint4*>(from));
  }
}

template <typename T>
__device__ void Store(const Vector& v, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    reinterpret_cast<float4*>(to)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(to)[1] = {v[4], v[5], v[6], v[7]};
  } else {
    *reinterpret_cast<uint4*>(to) = {Pack<T>(v[0], v[1]), Pack<T>(v[2], v[3]), Pack<T>(v[4], v[5]),
                                     Pack<T>(v[6], v[7])};
  }
}

// The vector of function(element of each argument).
template <typename Function, typename... Vectors>
__device__ Vector Map(const Function& function, const Vectors&... vectors) {
  Vector result;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) result[i] = function(vectors[i]...);
  return result;
}

}  // namespace cistern::cuda
