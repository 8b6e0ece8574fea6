// The op suite sees only a CPU's best integer unit, with a roomy scratch.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "kernels/cpu/kernel_choice.h"
#include "tests/kernels/cpu/test_cpus.h"
#include "tests/kernels/quantized_matrix.h"

namespace cistern::cpu {
namespace {

// `scratch_bytes` are allocated exactly, so that a sanitizer sees an overrun.
std::vector<float> MultiplyWith(const MatrixKernel& kernel, const HostQuantMatrix& weights,
                                FloatTensor x, size_t scratch_bytes) {
  Matrix matrix = {.format = StorageFormat::kQuantized,
                   .rows = weights.values.rows,
                   .cols = x.cols,
                   .quant = weights.format};
  std::vector<std::byte> packed(
      PackedMatrixBytes(matrix.rows, matrix.cols, matrix.format, matrix.quant));
  matrix.data = packed.data();
  for (int row = 0; row < matrix.rows; ++row) {
    kernel.PackRows(&weights.unpacked[row * UnpackedRowBytes(matrix)], row, /*num_rows=*/1, matrix);
  }
  std::vector<float> scratch(scratch_bytes / sizeof(float));
  std::vector<float> out(static_cast<size_t>(x.rows) * matrix.rows);
  kernel.Multiply({.x = x, .num_outputs = matrix.rows, .out = {out.data(), x.rows, matrix.rows}},
                  matrix, scratch);
  return out;
}

TEST(IntegerKernelTest, EveryUnitAndScratchGivesTheSameBits) {
  constexpr int kRows = 23;
  constexpr int kCols = 2112;
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> inputs(size_t{kRows} * kCols);
  for (float& input : inputs) input = normal(random);
  const FloatTensor x = {inputs.data(), kRows, kCols};
  for (const auto& [name, format] : TestQuantFormats()) {
    if (format.code == CodeType::kFp8) continue;
    const HostQuantMatrix weights(19, kCols, format, random);
    for (const TestCpu& cpu : TestCpus()) {
      SCOPED_TRACE(name + " on " + cpu.name);
      BecomeCpu(cpu.id);
      const std::vector<float> expected = MultiplyWith(
          KernelChoice(CpuArithmetic::kInt8).For({.format = StorageFormat::kQuantized}), weights, x,
          kMinPrivateScratchBytes);
      for (const IntegerUnit unit : {IntegerUnit::kPlain, IntegerUnit::kDots, IntegerUnit::kAmx}) {
        if (const MatrixKernel* kernel = IntegerKernel(unit)) {
          EXPECT_EQ(MultiplyWith(*kernel, weights, x, kMinProductScratchBytes), expected)
              << kernel->Name();
        }
      }
    }
  }
}

TEST(IntegerKernelTest, BestUnitIsChosenForIntegerCodesAlone) {
  for (const TestCpu& cpu : TestCpus()) {
    SCOPED_TRACE(cpu.name);
    BecomeCpu(cpu.id);
    const KernelChoice choice(CpuArithmetic::kInt8);
    Matrix matrix = {.format = StorageFormat::kQuantized};
    const IntegerUnit best = cpu.has_amx         ? IntegerUnit::kAmx
                             : cpu.has_byte_dots ? IntegerUnit::kDots
                                                 : IntegerUnit::kPlain;
    EXPECT_EQ(&choice.For(matrix), IntegerKernel(best));
    EXPECT_EQ(&KernelChoice(CpuArithmetic::kF32).For(matrix), &WideningKernel());
    matrix.quant.code = CodeType::kFp8;
    EXPECT_EQ(&choice.For(matrix), &WideningKernel());
  }
}

}  // namespace
}  // namespace cistern::cpu
