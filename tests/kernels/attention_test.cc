// Attention over pools of 16-bit and 32-bit numbers.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "tests/kernels/attention_fixture.h"

namespace cistern {
namespace {

CISTERN_TEST_EVERY_BACKEND(AttentionTest);

TEST_P(AttentionTest, MatchesTheReferenceForAnyHeadSizeAndGroup) {
  struct Case {
    int num_kv, group_size, size, num_tokens;
  };
  const std::vector<Case> cpu_cases = {
      {1, 1, 2, 1},   {2, 1, 2, 300}, {3, 3, 64, 290},          {2, 2, 6, 530},
      {1, 7, 34, 70}, {2, 4, 80, 33}, {1, 2, kMaxHeadSize, 50}, {1, 71, 10, 21}};
  const std::vector<Case> gpu_cases = {{1, 1, 64, 1},   {2, 1, 64, Affordable(530, 200)},
                                       {3, 3, 64, 70},  {2, 1, 96, 130},
                                       {1, 7, 128, 65}, {1, 2, 256, 100},
                                       {1, 37, 64, 21}, {4, 8, 256, 2}};
  for (const DType dtype : GetParam().kv_dtypes) {
    for (const auto [num_kv, group_size, size, num_tokens] : on_cpu() ? cpu_cases : gpu_cases) {
      if (dtype == DType::kBf16 && size == 2) continue;  // Such a head never gets a bf16 pool.
      const Heads heads = {
          .num_kv = num_kv, .group_size = group_size, .size = size, .dtype = dtype};
      ExpectChunksMatch(heads, {{num_tokens, num_tokens}}, /*marked=*/false, 1, Tolerance(heads));
    }
  }
}

TEST_P(AttentionTest, ChunksAndSingleRowsShareAStepAtAnyPosition) {
  const std::vector<LastRows> chunks = {{1, 1},   {40, 23}, {16, 1},  {2, 2},  {17, 1},
                                        {257, 1}, {33, 2},  {256, 1}, {99, 4}, {2, 1}};
  for (const int size : {64, 96, 128, 256}) {
    const Heads heads = {.num_kv = size == 64 ? 2 : 1,
                         .group_size = size == 256 ? 1 : 2,
                         .size = size,
                         .dtype = GetParam().kv_dtypes.back()};
    ExpectChunksMatch(heads, chunks, /*marked=*/true, 1, Tolerance(heads));
  }
}

TEST_P(AttentionTest, SingleRowsMatchTheReferenceForAnyGroup) {
  struct Case {
    int num_kv, group_size, size;
  };
  for (const auto [num_kv, group_size, size] :
       {Case{3, 1, 64}, {2, 3, 96}, {1, 8, 128}, {1, 9, 256}, {1, 16, 64}, {2, 17, 64}}) {
    const Heads heads = {.num_kv = num_kv,
                         .group_size = group_size,
                         .size = size,
                         .dtype = GetParam().kv_dtypes.back()};
    ExpectChunksMatch(heads, {{700, 1}, {31, 1}}, /*marked=*/false, 1, Tolerance(heads));
  }
}

TEST_P(AttentionTest, OnlyTheFirstElementsOfAHeadNeedTurn) {
  for (const int num_still : {on_cpu() ? 2 : 32, 16, 64}) {
    const Heads heads = {.num_kv = 2,
                         .group_size = 2,
                         .size = 64,
                         .dtype = GetParam().kv_dtypes.back(),
                         .num_still = num_still};
    ExpectChunksMatch(heads, {{20, 20}, {40, 1}}, /*marked=*/false, 1, Tolerance(heads));
  }
}

// Windows begin on both sides of the edges of tiles, segments and pieces, and some are shorter than
// a chunk, so that its rows have no token in common.
TEST_P(AttentionTest, RowSeesExactlyItsWindow) {
  const std::vector<LastRows> chunks = {{70, 70}, {1, 1},   {300, 50}, {288, 1},
                                        {289, 1}, {600, 3}, {813, 1},  {516, 6}};
  for (const int window : {1, 3, 33, 258, 300}) {
    const Heads heads = {.num_kv = 1,
                         .group_size = window == 33 ? 3 : 1,
                         .size = window == 3 ? 256 : 64,
                         .dtype = GetParam().kv_dtypes.back(),
                         .window = window};
    SCOPED_TRACE(window);
    ExpectChunksMatch(heads, chunks, /*marked=*/true, 1, Tolerance(heads));
  }
}

TEST_P(AttentionTest, EachHeadsScoresFallByItsSlope) {
  for (const auto& [num_kv, group_size] : {std::pair(5, 1), {2, 3}}) {
    const Heads heads = {.num_kv = num_kv,
                         .group_size = group_size,
                         .size = 64,
                         .dtype = GetParam().kv_dtypes.back(),
                         .num_still = 64,
                         .sloped = true};
    ExpectChunksMatch(heads, {{37, 37}, {600, 1}, {270, 17}}, /*marked=*/true, 1, Tolerance(heads));
  }
}

TEST_P(AttentionTest, TokenThatIsNotFiniteSpoilsOnlyTheRowsWhoseWindowItIsIn) {
  constexpr int kBad = 22;  // The first of a pair, which a window's start can cut off.
  const Heads heads = Either({.num_kv = 1, .group_size = 1, .size = 8, .window = 10}, 64);
  HostTensor qkv = RandomTensor(50, heads.qkv_cols());
  const HostTensor clean = Prefill(heads, qkv);
  std::ranges::fill(qkv.Row(kBad).last(heads.size), std::numeric_limits<float>::quiet_NaN());
  const HostTensor out = Prefill(heads, qkv);
  for (int row = 0; row < out.rows; ++row) {
    const bool sees_it = row >= kBad && row < kBad + heads.window;
    EXPECT_EQ(static_cast<bool>(SameBits(out.Rows(row, 1), clean.Rows(row, 1))), !sees_it) << row;
  }
}

TEST_P(AttentionTest, EveryTokenOfALongContextCountsOnce) {
  const Heads heads = {
      .num_kv = 1, .group_size = 1, .size = 256, .dtype = GetParam().kv_dtypes.back()};
  ExpectChunksMatch(heads, {{8449, 1}, {767, 1}, {640, 3}}, /*marked=*/true, 0.3F,
                    Tolerance(heads));
}

// A GPU cuts these contexts into pieces, and with a window most of the pieces are empty.
TEST_P(AttentionTest, ShortChunksSeeEveryTokenOfLongContexts) {
  for (const auto& [size, window] : {std::pair(128, kWholeContext), {64, 700}}) {
    const Heads heads = {.num_kv = 1,
                         .group_size = 2,
                         .size = size,
                         .dtype = GetParam().kv_dtypes.back(),
                         .window = window};
    ExpectChunksMatch(heads, {{4112, 16}, {1100, 1}, {1300, Affordable(150, 3)}}, /*marked=*/true,
                      0.3F, Tolerance(heads));
  }
}

// Together the contexts are too long for a GPU to cut them all into its shortest pieces.
TEST_P(AttentionTest, ManySingleRowsShareBlocksAndEndAtEveryPlaceInThem) {
  constexpr int kFirst = 1000;
  const Heads heads = {
      .num_kv = 1, .group_size = 1, .size = 64, .dtype = GetParam().kv_dtypes.back()};
  HostTensor qkv = RandomTensor(kFirst + 65, heads.qkv_cols(), 0.3F);
  MarkValues(heads, qkv, random());
  Start(heads, {qkv});
  SkipTo(0, qkv.rows);
  EXPECT_TRUE(
      Near(RepeatAsSingleRows(kFirst), ReferenceAttention(heads, qkv, kFirst), Tolerance(heads)));
}

TEST_P(AttentionTest, StaysAccurateWhenScoresAreFarApart) {
  const Heads heads = Either({.num_kv = 1, .group_size = 2, .size = 16, .dtype = DType::kF32}, 64);
  const int length = Affordable(600, 200);
  ExpectChunksMatch(heads, {{length, length}, {600, 1}}, /*marked=*/false, 7, 1e-3);
}

TEST_P(AttentionTest, BitsDoNotDependOnChunksBatchOrThreads) {
  capacity().cuda.batch_invariant = true;
  std::vector<Heads> all_heads = {
      Either({.num_kv = 2, .group_size = 1, .size = 22, .dtype = DType::kF32}, 64),
      Either({.num_kv = 1, .group_size = 2, .size = 18, .window = 37, .sloped = true}, 64),
      Either({.num_kv = 1, .group_size = 1, .size = 8, .window = 270}, 64),
      Either({.num_kv = 3, .group_size = 3, .size = 64}, 128),
      Either({.num_kv = 1, .group_size = 5, .size = 38}, 96)};
  all_heads.resize(Affordable(5, 2));
  for (const Heads& heads : all_heads) ExpectSameBitsInAnySteps(heads);
}

// On the CPU, partial results for so many queries overflow the threads' scratch, and are merged in
// several goes. A GPU must not split the last row's context, as it otherwise would.
TEST_P(AttentionTest, ShortChunkAtTheEndOfALongContextHasThePrefillsBits) {
  capacity().cuda.batch_invariant = true;
  const Heads heads = Either({.num_kv = 2, .group_size = 2, .size = 2, .dtype = DType::kF32}, 64);
  const HostTensor qkv = RandomTensor(Affordable(3590, 300), heads.qkv_cols());
  const int num_rows = Affordable(qkv.rows, 30);
  Start(heads, {qkv});
  SkipTo(0, qkv.rows - num_rows);
  Step({num_rows});
  const HostTensor expected = sequence(0).out.Rows(num_rows - 24, 24);
  EXPECT_TRUE(Near(expected, ReferenceAttention(heads, qkv, qkv.rows - 24), 3e-6));

  for (const int count : {24, 1}) {
    Start(heads, {qkv});
    SkipTo(0, qkv.rows - count);
    Step({count});
    EXPECT_TRUE(SameBits(sequence(0).out, expected.Rows(24 - count, count))) << count;
  }
}

TEST_P(AttentionTest, TokenThatIsNotFiniteSpoilsLaterRowsAndNoEarlierOne) {
  constexpr int kBad = 21;
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Heads heads = Either({.num_kv = 1, .group_size = 1, .size = 8}, 64);
  const HostTensor qkv = RandomTensor(300, heads.qkv_cols());
  const HostTensor clean = Prefill(heads, qkv.Rows(0, 40));
  // Head 1 is the key, and head 2 the value.
  for (const auto& [head, bad] : {std::pair(2, kNan), {2, kInfinity}, {1, kNan}}) {
    SCOPED_TRACE(testing::Message() << bad << " in head " << head);
    HostTensor spoilt = qkv;
    std::ranges::fill(spoilt.Row(kBad).subspan(head * heads.size, heads.size), bad);
    Start(heads, {spoilt, qkv.Rows(0, 40)});
    Step({40, 40});
    SkipTo(0, qkv.rows - 1);
    Step({1});
    const HostTensor& out = sequence(0).out;
    EXPECT_TRUE(SameBits(out.Rows(0, kBad), clean.Rows(0, kBad)));
    EXPECT_TRUE(std::ranges::none_of(out.Rows(kBad, out.rows - kBad).values,
                                     [](float value) { return std::isfinite(value); }));
    EXPECT_TRUE(SameBits(sequence(1).out, clean));
  }
}

// A first token attends only to itself, so its output is its value as the pool holds it. Only the
// CPU's pool is narrower than its operands, so only there is anything left to round.
TEST_P(AttentionTest, HalfPrecisionPoolRoundsToNearestEvenAndSaturates) {
  const Heads heads = Either({.num_kv = 1, .group_size = 1, .size = 512}, 256);
  std::vector<float> values = {1 + 0x1p-11F, 1 + 0x3p-11F, 2 - 0x1p-12F, 0x1p-25F, 0x3p-25F,
                               0x1p-24F,     0x1.ffep-15F, 65519,        65520,    -3e38F};
  for (int i = 0; std::ssize(values) < heads.size; ++i) {
    values.push_back(std::ldexp(RandomFloats(1)[0], (i % 46) - 27));
  }
  std::vector<float> expected = values;
  const float limit = on_cpu() && heads.dtype == DType::kBf16 ? 3e38F : 65504;
  for (float& value : expected) value = Round(std::clamp(value, -limit, limit), heads.dtype);
  for (const int num_rows : {1, 2}) {
    HostTensor qkv = RandomTensor(num_rows, heads.qkv_cols());
    std::ranges::copy(on_cpu() ? values : expected, qkv.Row(0).last(heads.size).begin());
    EXPECT_EQ(Prefill(heads, qkv).Rows(0, 1).values, expected);
  }
}

}  // namespace
}  // namespace cistern
