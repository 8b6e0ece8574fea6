// What the tests of ops on quantised matrices share.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/quantized_matrix.h"

namespace cistern {

// The kinds of CPU that round activations round them to int8 here.
class QuantizedFixture : public BackendTest {
 protected:
  QuantizedFixture() {
    if (rounds_to_int8()) capacity().cpu_arithmetic = CpuArithmetic::kInt8;
    capacity().cuda.batch_invariant = true;
  }

  static bool rounds_to_int8() {
    return on_cpu() && GetParam().cpu_arithmetic != CpuArithmetic::kF32;
  }

  Matrix PackQuantized(const HostQuantMatrix& weights) {
    return PackRows(weights.unpacked, {.format = StorageFormat::kQuantized,
                                       .rows = weights.values.rows,
                                       .cols = weights.values.cols,
                                       .quant = weights.format});
  }

  // Activations that int8 holds exactly, with scales that differ from run to run.
  HostTensor ExactInputs(int rows, int cols) {
    std::vector<float> values;
    const int smallness = 7 + (std::ilogb(cols) / 2);
    for (int run = 0; run < rows * cols / kQuantRun; ++run) {
      const int exponent = -smallness - static_cast<int>(random()() % 3);
      for (int i = 0; i < kQuantRun; ++i) {
        const int level = i % 16 == run % 16 ? 127 : static_cast<int>(random()() % 128);
        values.push_back(
            std::ldexp(static_cast<float>(random()() % 2 == 0 ? level : -level), exponent));
      }
    }
    return HostTensor::Of(rows, values, operand_dtype());
  }

  // A GPU may round each weight to 16 bits, and the product before its bias is added.
  static std::vector<Expected> Product(const HostTensor& x, const HostTensor& weight,
                                       std::span<const float> bias = {}) {
    std::vector<Expected> out;
    for (int row = 0; row < x.rows; ++row) {
      for (int i = 0; i < weight.rows; ++i) {
        const double product = Dot(x.Row(row), weight.Row(i));
        Expected& expected = out.emplace_back(product + (bias.empty() ? 0 : bias[i]));
        if (x.dtype == DType::kF32) continue;
        expected.slack = RoundingError(product, x.dtype);
        for (int col = 0; col < x.cols; ++col) {
          expected.slack += std::abs(x.Row(row)[col]) * RoundingError(weight.Row(i)[col], x.dtype);
        }
      }
    }
    return out;
  }

  HostTensor Multiply(const HostTensor& x, const Matrix& matrix,
                      const std::vector<float>& bias = {}) {
    const Tensor input = Upload(x);
    const std::span<const float> biases = UploadList(bias);
    const Tensor out = NewTensor(x.rows, matrix.rows);
    Run([&] { backend().MatMul(input, matrix, biases, out); });
    return Download(out);
  }

  static constexpr double kTolerance = 2e-5;
};

}  // namespace cistern
