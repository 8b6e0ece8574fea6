// Attention over 8-bit pools.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "tests/kernels/attention_fixture.h"

namespace cistern {
namespace {

class CodedAttentionTest : public AttentionTest {
 protected:
  static constexpr std::array kFormats = {KvFormat::kInt8, KvFormat::kFp8};

  // The CPU widens codes to bf16 where it would choose a bf16 pool, and otherwise to f32.
  static Heads Coded(KvFormat format, const Heads& cpu_heads, int gpu_head_size) {
    Heads heads = cpu_heads;
    heads.codes = format;
    if (!on_cpu()) heads.size = gpu_head_size;
    const bool bf16 = GetParam().kv_dtypes.front() == DType::kBf16 && heads.size > 2 &&
                      heads.size % GetParam().bf16_head_multiple == 0 &&
                      (GetParam().bf16_head_multiple == 1 || heads.size <= 256);
    heads.dtype = bf16 ? DType::kBf16 : operand_dtype();
    return heads;
  }

  // The root mean square of the error against attention with no codes, as a share of the output's.
  double ErrorOfCodes(const Heads& heads, const HostTensor& qkv) {
    Heads plain = heads;
    plain.codes.reset();
    plain.dtype = DType::kF32;
    const std::vector<Expected> expected = ReferenceAttention(plain, qkv, 0);
    const HostTensor out = Prefill(heads, qkv);
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      errors += std::pow(out.values[i] - expected[i].value, 2);
      squares += std::pow(expected[i].value, 2);
    }
    return std::sqrt(errors / squares);
  }
};
CISTERN_TEST_EVERY_BACKEND(CodedAttentionTest);

// A GPU whose kernels failed their start-up check would pass the other tests with its plain one.
TEST_P(CodedAttentionTest, RunsOnTheKernelsThatWereMeant) {
  for (const KvFormat format : kFormats) {
    capacity().kv_format = format;
    const BackendReport report = backend().Describe();
    EXPECT_EQ(report.warning.empty(), GetParam().warning.empty()) << report.warning;
    EXPECT_EQ(report.description.find("Hopper attention"), std::string::npos);
  }
}

// The CPU's segments are shorter for larger heads, and fewer queries then share a pass.
TEST_P(CodedAttentionTest, MatchesTheReferenceForAnyHeadSizeAndGroup) {
  struct Case {
    int num_kv, group_size, size, gpu_size, num_tokens;
  };
  std::vector<Case> cases = {{2, 3, 64, 64, Affordable(270, 70)},
                             {2, 1, 96, 96, Affordable(140, 40)},
                             {1, 7, 128, 128, Affordable(133, 35)},
                             {1, 2, kMaxHeadSize, 256, 37},
                             {2, 1, 2, 0, 20},
                             {1, 2, 6, 0, 270},
                             {1, 53, 20, 0, 21}};
  if (!on_cpu()) cases.resize(4);
  for (const KvFormat format : kFormats) {
    for (const auto [num_kv, group_size, size, gpu_size, num_tokens] : cases) {
      const Heads heads =
          Coded(format, {.num_kv = num_kv, .group_size = group_size, .size = size}, gpu_size);
      ExpectChunksMatch(heads,
                        {{num_tokens, std::min(num_tokens, 30)}, {num_tokens + 100, 1}, {1, 1}},
                        /*marked=*/false, 1, 3e-6);
    }
  }
}

TEST_P(CodedAttentionTest, WindowsSlopesAndStillElementsApply) {
  const std::vector<LastRows> chunks = {{40, 40}, {300, 20}, {289, 1}, {600, 3}, {813, 1}};
  for (const auto& [format, window] :
       {std::pair(KvFormat::kFp8, 33), {KvFormat::kInt8, 3}, {KvFormat::kInt8, 300}}) {
    SCOPED_TRACE(window);
    const Heads heads = {.num_kv = 1,
                         .group_size = 2,
                         .size = window == 300 ? 160 : 64,
                         .num_still = window == 3 ? 64 : 32,
                         .window = window,
                         .sloped = window == 33};
    ExpectChunksMatch(Coded(format, heads, 64), chunks, /*marked=*/true, 1, 3e-6);
  }
}

// Rounding a normal variable to int8 leaves an error of about 0.5%, and to E4M3 about 2.6%. The
// output has that of the keys and that of the values.
TEST_P(CodedAttentionTest, StaysCloseToAttentionWithoutCodes) {
  for (const auto& [format, most] : {std::pair(KvFormat::kInt8, 0.01), {KvFormat::kFp8, 0.045}}) {
    const Heads heads = Coded(format, {.num_kv = 1, .group_size = 1, .size = 64}, 64);
    EXPECT_LT(ErrorOfCodes(heads, RandomTensor(60, heads.qkv_cols())), most);
  }
}

// Without the Hadamard matrix, this channel would make each step of the codes 0.4 wide, and the
// error about 8%.
TEST_P(CodedAttentionTest, OneLargeChannelOfTheKeysDoesNotDrownTheOthers) {
  const Heads heads =
      Coded(KvFormat::kInt8, {.num_kv = 1, .group_size = 1, .size = 128, .num_still = 128}, 128);
  HostTensor qkv = RandomTensor(60, heads.qkv_cols());
  for (int row = 0; row < qkv.rows; ++row) qkv.Row(row)[heads.size + 61] = 100;
  EXPECT_LT(ErrorOfCodes(heads, qkv), 0.035);
}

// A first token attends only to itself, so its output is its value as the pool holds it.
TEST_P(CodedAttentionTest, ValuesOfAnySizeKeepTheirPrecision) {
  const bool f16 = operand_dtype() == DType::kF16;
  for (const auto& [format, share] : {std::pair(KvFormat::kInt8, 0.01F), {KvFormat::kFp8, 0.07F}}) {
    const Heads heads = Coded(format, {.num_kv = 1, .group_size = 1, .size = 64}, 64);
    for (const float largest : {0.0F, f16 ? 0x1p-12F : 0x1p-80F, f16 ? 65504 : 0x1p126F}) {
      HostTensor qkv = RandomTensor(1, heads.qkv_cols());
      const std::span<float> value = qkv.Row(0).last(heads.size);
      for (float& x : value) x = Round(std::clamp(x, -1.0F, 1.0F) * largest, qkv.dtype);
      const HostTensor out = Prefill(heads, qkv);
      for (int i = 0; i < heads.size; ++i) EXPECT_NEAR(out.values[i], value[i], largest * share);
    }
  }
}

TEST_P(CodedAttentionTest, BitsDoNotDependOnChunksBatchOrThreads) {
  capacity().cuda.batch_invariant = true;
  ExpectSameBitsInAnySteps(
      Coded(KvFormat::kInt8, {.num_kv = 1, .group_size = 2, .size = 160, .window = 270}, 64));
  ExpectSameBitsInAnySteps(
      Coded(KvFormat::kFp8, {.num_kv = 2, .group_size = 1, .size = 22, .sloped = true}, 64));
}

TEST_P(CodedAttentionTest, ElementThatIsNotFiniteSpoilsOnlyTheRowsThatSeeIt) {
  constexpr int kBad = 22;
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const KvFormat format : kFormats) {
    const Heads heads = Coded(format, {.num_kv = 1, .group_size = 1, .size = 32, .window = 10}, 64);
    const HostTensor qkv = RandomTensor(40, heads.qkv_cols());
    const HostTensor clean = Prefill(heads, qkv);
    // Head 1 is the key, and head 2 the value.
    for (const auto& [head, bad] :
         {std::pair(1, kNan), {1, kInfinity}, {2, kNan}, {2, -kInfinity}}) {
      SCOPED_TRACE(testing::Message() << bad << " in head " << head);
      HostTensor spoilt = qkv;
      spoilt.Row(kBad)[(head * heads.size) + 19] = bad;
      Start(heads, {spoilt, qkv});
      Step({qkv.rows, qkv.rows});
      EXPECT_TRUE(SameBits(sequence(1).out, clean));
      for (int row = 0; row < qkv.rows; ++row) {
        const HostTensor out = sequence(0).out.Rows(row, 1);
        if (row < kBad || row >= kBad + heads.window) {
          EXPECT_TRUE(SameBits(out, clean.Rows(row, 1))) << row;
        } else {
          EXPECT_TRUE(std::ranges::none_of(out.values, [](float x) { return std::isfinite(x); }));
        }
      }
    }
  }
}

}  // namespace
}  // namespace cistern
