// The op suite sees only a CPU's best integer unit, with a roomy scratch.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "kernels/cpu/kernel_choice.h"
#include "tests/kernels/cpu/test_cpus.h"
#include "tests/kernels/quantized_matrix.h"

namespace cistern::cpu {
namespace {

constexpr int kRows = 23;
constexpr int kCols = 2112;

std::vector<float> RandomInputs(std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> inputs(size_t{kRows} * kCols);
  for (float& input : inputs) input = normal(random);
  return inputs;
}

const MatrixKernel& BestKernel() {
  return KernelChoice(CpuArithmetic::kInt8).For({.format = StorageFormat::kQuantized});
}

// `scratch_bytes` are allocated exactly, so that a sanitizer sees an overrun.
std::vector<float> MultiplyWith(const MatrixKernel& kernel, const HostQuantMatrix& weights,
                                FloatTensor x, bool is_head, size_t scratch_bytes) {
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
  kernel.Multiply({.x = x,
                   .num_outputs = matrix.rows,
                   .out = {out.data(), x.rows, matrix.rows},
                   .is_head = is_head},
                  matrix, scratch);
  return out;
}

TEST(IntegerKernelTest, EveryUnitAndScratchGivesTheSameBits) {
  std::mt19937 random(1);
  std::vector<float> inputs = RandomInputs(random);
  const FloatTensor x = {inputs.data(), kRows, kCols};
  for (const auto& [name, format] : TestQuantFormats()) {
    if (format.code == CodeType::kFp8) continue;
    const HostQuantMatrix weights(19, kCols, format, random);
    const bool is_head = format.has_steps;  // Three of the five code types.
    for (const TestCpu& cpu : TestCpus()) {
      SCOPED_TRACE(name + " on " + cpu.name);
      BecomeCpu(cpu.id);
      const std::vector<float> expected =
          MultiplyWith(BestKernel(), weights, x, is_head, kMinPrivateScratchBytes);
      for (const IntegerUnit unit : {IntegerUnit::kPlain, IntegerUnit::kDots, IntegerUnit::kAmx}) {
        if (const MatrixKernel* kernel = IntegerKernel(unit)) {
          EXPECT_EQ(MultiplyWith(*kernel, weights, x, is_head, kMinProductScratchBytes), expected)
              << kernel->Name();
        }
      }
    }
  }
}

TEST(IntegerKernelTest, SecondTermOfAHeadRecoversWhatRoundingLost) {
  std::mt19937 random(1);
  std::vector<float> inputs = RandomInputs(random);
  const HostQuantMatrix weights(19, kCols, {.code = CodeType::kInt6}, random);
  for (const TestCpu& cpu : TestCpus()) {
    BecomeCpu(cpu.id);
    const auto largest_error = [&](bool is_head) {
      const std::vector<float> out = MultiplyWith(
          BestKernel(), weights, {inputs.data(), kRows, kCols}, is_head, kMinProductScratchBytes);
      double largest = 0;
      for (int i = 0; i < std::ssize(out); ++i) {
        const auto row = std::span(inputs).subspan(size_t{kCols} * (i / 19), kCols);
        largest = std::max(largest, std::abs(out[i] - Dot(row, weights.values.Row(i % 19))));
      }
      return largest;
    };
    EXPECT_LT(largest_error(true), largest_error(false) / 100) << cpu.name;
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
