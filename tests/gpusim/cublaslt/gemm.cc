#include "tests/gpusim/cublaslt/gemm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "tests/gpusim/half.h"
#include "tests/gpusim/machine/program.h"

namespace cistern::gpusim {
namespace {

constexpr int kWidth = 8;
using Vector [[gnu::vector_size(kWidth * sizeof(float))]] = float;

// Columns of A that share each load from B.
constexpr int kTile = 8;
using Sums = std::array<float, kTile>;

// Four bits of exponent with a bias of 7, three of mantissa, and no infinity.
float FromE4m3(uint8_t bits) {
  const int exponent = bits >> 3 & 15;
  const int mantissa = (bits & 7) + (exponent == 0 ? 0 : 8);
  const float magnitude =
      (bits & 0x7f) == 0x7f ? NAN : (mantissa << std::max(exponent, 1)) * 0x1p-10f;
  return bits & 0x80 ? -magnitude : magnitude;
}

// Converts a column to f32. The rest of `out` stays zero.
void ReadColumn(GlobalMemory& memory, const Matrix& matrix, int64_t column, float* out) {
  const int64_t rows = matrix.layout.rows;
  const auto* bytes = reinterpret_cast<const uint8_t*>(
      memory.Read(matrix.address + column * matrix.layout.stride_bytes(),
                  rows * matrix.layout.element_bytes()));
  const auto* halves = reinterpret_cast<const uint16_t*>(bytes);
  if (matrix.layout.type == CUDA_R_8F_E4M3) {
    std::transform(bytes, bytes + rows, out, FromE4m3);
  } else if (matrix.layout.type == CUDA_R_16BF) {
    std::transform(halves, halves + rows, out, [](uint16_t bits) { return FromBf16(bits); });
  } else {
    std::transform(halves, halves + rows, out, [](uint16_t bits) { return FromF16(bits); });
  }
}

Vector LoadVector(const float* values) {
  Vector vector;
  std::memcpy(&vector, values, sizeof(vector));
  return vector;
}

// The dot products of one column of B with a tile of A. `depth` is a multiple of kWidth.
Sums Dot(const float* a, const float* b, int64_t depth, Summation summation) {
  const int64_t num_vectors = depth / kWidth;
  Sums totals = {};
  for (int split = 0; split < summation.splits; ++split) {
    const int64_t end = num_vectors * (split + 1) / summation.splits;
    Vector sums[kTile] = {};
    for (int64_t i = num_vectors * split / summation.splits; i < end; ++i) {
      const int64_t k = kWidth * (summation.backwards ? num_vectors - 1 - i : i);
      const Vector factor = LoadVector(b + k);
#pragma GCC unroll 8
      for (int j = 0; j < kTile; ++j) sums[j] += LoadVector(a + j * depth + k) * factor;
    }
#pragma GCC unroll 8
    for (int j = 0; j < kTile; ++j) {
      const Vector s = sums[j];
      totals[j] += ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
    }
  }
  return totals;
}

void StoreElement(std::byte* column, int64_t row, cudaDataType type, float value) {
  if (type == CUDA_R_32F) {
    std::memcpy(column + row * 4, &value, 4);
  } else {
    const uint16_t bits = type == CUDA_R_16BF ? ToBf16(value) : ToF16(value);
    std::memcpy(column + row * 2, &bits, 2);
  }
}

}  // namespace

void Multiply(GlobalMemory& memory, float alpha, const Matrix& a, const Matrix& b, const Matrix& d,
              Summation summation) {
  const int64_t depth = RoundUp(a.layout.rows, kWidth);
  const auto [type, rows, columns, leading_dimension] = d.layout;
  std::vector<float> wide_b(columns * depth);
  std::vector<std::byte*> results(columns);
  for (int64_t column = 0; column < columns; ++column) {
    ReadColumn(memory, b, column, &wide_b[column * depth]);
    results[column] =
        memory.Write(d.address + column * d.layout.stride_bytes(), rows * d.layout.element_bytes());
  }
  std::vector<float> tile(kTile * depth);
  for (int64_t first = 0; first < rows; first += kTile) {
    const int count = std::min<int64_t>(kTile, rows - first);
    for (int j = 0; j < count; ++j) ReadColumn(memory, a, first + j, &tile[j * depth]);
    for (int64_t column = 0; column < columns; ++column) {
      const Sums sums = Dot(tile.data(), &wide_b[column * depth], depth, summation);
      for (int j = 0; j < count; ++j)
        StoreElement(results[column], first + j, type, alpha * sums[j]);
    }
  }
}

}  // namespace cistern::gpusim
