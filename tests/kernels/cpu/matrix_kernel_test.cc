// What the op suite cannot see of the kernels that use scratch: sanitizers do not follow AMX's
// loads and stores, and a back end's operands are always aligned.
#include "kernels/cpu/matmul/matrix_kernel.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "kernels/cpu/kernel_choice.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/cpu/test_cpus.h"

namespace cistern::cpu {
namespace {

constexpr int kRows = 51;
constexpr int kOutputs = 45;
constexpr int kInputs = 2080;
constexpr size_t kLeastScratch = kMinProductScratchBytes / sizeof(float);

// Floats at an odd address, between guards that must be as they were at the end.
class Guarded {
 public:
  explicit Guarded(size_t count) : all_(count + (2 * kGuardFloats), kGuard) {}
  ~Guarded() {
    EXPECT_EQ(std::count(all_.begin(), all_.begin() + kGuardFloats, kGuard), kGuardFloats);
    EXPECT_EQ(std::count(all_.end() - kGuardFloats, all_.end(), kGuard), kGuardFloats);
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  std::span<float> floats() { return {all_.begin() + kGuardFloats, all_.end() - kGuardFloats}; }

 private:
  static constexpr int kGuardFloats = 4097;
  static constexpr float kGuard = 12345;
  std::vector<float> all_;
};

class MatrixKernelTest : public testing::TestWithParam<BackendKind> {
 protected:
  void SetUp() override {
    BecomeCpu(GetParam().cpu_id);
    kernel_ = &KernelChoice(GetParam().cpu_arithmetic).For(weight_);
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::ranges::generate(x_.floats(), [&] { return normal(random); });
    std::vector<uint16_t> row(kInputs);
    for (int output = 0; output < kOutputs; ++output) {
      for (uint16_t& bits : row) bits = std::bit_cast<uint32_t>(normal(random)) >> 16U;
      kernel_->PackRows(std::as_bytes(std::span(row)).data(), output, /*num_rows=*/1, weight_);
    }
  }

  std::vector<float> Multiply(size_t scratch_floats) {
    Guarded scratch(scratch_floats);
    Guarded out(size_t{kRows} * kOutputs);
    kernel_->Multiply({.x = {x_.floats().data(), kRows, kInputs},
                       .num_outputs = kOutputs,
                       .out = {out.floats().data(), kRows, kOutputs}},
                      weight_, scratch.floats());
    return {out.floats().begin(), out.floats().end()};
  }

  Guarded x_{size_t{kRows} * kInputs};
  std::vector<std::byte> packed_{
      static_cast<size_t>(PackedMatrixBytes(kOutputs, kInputs, StorageFormat::kBf16))};
  Matrix weight_ = {.data = packed_.data(), .rows = kOutputs, .cols = kInputs};
  const MatrixKernel* kernel_ = nullptr;
};
CISTERN_TEST_EVERY_BACKEND(MatrixKernelTest);

TEST_P(MatrixKernelTest, AnyScratchGivesTheSameBitsAndIsNotOverrun) {
  const std::vector<float> roomy = Multiply(64 * kLeastScratch);
  for (const size_t floats : {kLeastScratch, kLeastScratch + 1, 3 * kLeastScratch}) {
    EXPECT_EQ(Multiply(floats), roomy) << floats;
  }
}

// Rounding by addition would carry the last two out of their exponent, and make them zero.
TEST_P(MatrixKernelTest, AnInputThatIsNotFiniteSpoilsItsRowAlone) {
  constexpr int kBadRow = 17;
  const std::vector<float> before = Multiply(kLeastScratch);
  for (const uint32_t bits : {0x7F800000U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    x_.floats()[(kBadRow * kInputs) + 40] = std::bit_cast<float>(bits);
    const std::vector<float> after = Multiply(kLeastScratch);
    for (size_t i = 0; i < after.size(); ++i) {
      ASSERT_TRUE(i / kOutputs == kBadRow ? !std::isfinite(after[i]) : after[i] == before[i]) << i;
    }
  }
}

TEST(KernelChoiceTest, RoundsByDefaultExactlyWhereTheCpuHasAUnitForIt) {
  for (const TestCpu& cpu : TestCpus()) {
    SCOPED_TRACE(cpu.name);
    BecomeCpu(cpu.id);
    const KernelChoice choice(CpuArithmetic::kBf16IfFaster);
    EXPECT_EQ(choice.rounds_to_bf16(), cpu.has_amx || cpu.has_avx512_bf16);
    EXPECT_EQ(choice.BestKvFormat(64) == KvFormat::kBf16, cpu.has_avx512_bf16);
    EXPECT_EQ(choice.BestKvFormat(80) == KvFormat::kBf16, cpu.has_avx512_bf16 && !cpu.has_amx);
    EXPECT_EQ(choice.BestKvFormat(2), KvFormat::kF16);
    EXPECT_EQ(choice.AttendsOnAmx(64), cpu.has_amx);
    EXPECT_EQ(choice.For({.cols = 34}).Name(), cpu.has_avx512_bf16 ? "AVX-512 BF16" : cpu.vectors);
    EXPECT_EQ(choice.For({.cols = 33}).Name(), cpu.vectors);
    EXPECT_EQ(choice.For({.format = StorageFormat::kF16, .cols = 32}).Name(), cpu.vectors);
    EXPECT_EQ(KernelChoice(CpuArithmetic::kF32).BestKvFormat(64), KvFormat::kF16);
  }
}

}  // namespace
}  // namespace cistern::cpu
