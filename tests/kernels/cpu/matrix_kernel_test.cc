// What the op suite cannot see of AMX: sanitizers do not follow its loads and stores, and a back
// end's operands are always aligned.
#include "kernels/cpu/matrix_kernel.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "hwy/targets.h"

namespace cistern::cpu {
namespace {

constexpr int kRows = 51;
constexpr int kOutputs = 45;
constexpr int kInputs = 1056;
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

class AmxTest : public testing::Test {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(0);
    if (AmxKernel() == nullptr) GTEST_SKIP() << "this CPU has no AMX, or Linux withholds it";
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::ranges::generate(x_.floats(), [&] { return normal(random); });
    std::vector<uint16_t> row(kInputs);
    for (int output = 0; output < kOutputs; ++output) {
      for (uint16_t& bits : row) bits = std::bit_cast<uint32_t>(normal(random)) >> 16U;
      AmxKernel()->PackRows(std::as_bytes(std::span(row)).data(), output, /*num_rows=*/1, weight_);
    }
  }

  std::vector<float> Multiply(size_t scratch_floats) {
    Guarded scratch(scratch_floats);
    Guarded out(size_t{kRows} * kOutputs);
    AmxKernel()->Multiply({.x = {x_.floats().data(), kRows, kInputs},
                           .num_outputs = kOutputs,
                           .out = {out.floats().data(), kRows, kOutputs}},
                          weight_, scratch.floats());
    return {out.floats().begin(), out.floats().end()};
  }

  Guarded x_{size_t{kRows} * kInputs};
  std::vector<std::byte> packed_{
      static_cast<size_t>(PackedMatrixBytes(kOutputs, kInputs, DType::kBf16))};
  Matrix weight_ = {.data = packed_.data(), .rows = kOutputs, .cols = kInputs};
};

TEST_F(AmxTest, AnyScratchGivesTheSameBitsAndIsNotOverrun) {
  const std::vector<float> roomy = Multiply(64 * kLeastScratch);
  for (const size_t floats : {kLeastScratch, kLeastScratch + 1, 3 * kLeastScratch}) {
    EXPECT_EQ(Multiply(floats), roomy) << floats;
  }
}

TEST_F(AmxTest, AnInfiniteInputSpoilsItsRowAlone) {
  constexpr int kBadRow = 17;
  const std::vector<float> before = Multiply(kLeastScratch);
  x_.floats()[(kBadRow * kInputs) + 40] = std::numeric_limits<float>::infinity();
  const std::vector<float> after = Multiply(kLeastScratch);
  for (size_t i = 0; i < after.size(); ++i) {
    EXPECT_TRUE(i / kOutputs == kBadRow ? !std::isfinite(after[i]) : after[i] == before[i]) << i;
  }
}

}  // namespace
}  // namespace cistern::cpu
