// RotaryAngles, RopeAndWriteKv and Attention, run together as the decoder runs them. Every pool has
// shuffled blocks, and NaN in each slot that has not been written.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "tests/kernels/attention_reference.h"
#include "tests/kernels/backend_fixture.h"

namespace cistern {
namespace {

struct Sequence {
  HostTensor qkv;  // For all of its positions, before rotation.
  std::vector<BlockId> block_table;
  int num_computed = 0;
  HostTensor out;  // For the positions that have attended.
};

// The last rows of a sequence.
struct Chunk {
  int length = 0;
  int num_rows = 0;
};

// Gives each token a value with a single 1, in a random place. An output is then a sum of a few
// probabilities. While there are well under a hundred, even bf16 shows that one is missing.
void MarkValues(const Heads& heads, HostTensor& qkv, std::mt19937& random) {
  for (int position = 0; position < qkv.rows; ++position) {
    const std::span<float> values = qkv.Row(position).last(heads.num_kv * heads.size);
    std::ranges::fill(values, 0);
    for (int head = 0; head < heads.num_kv; ++head) {
      values[(head * heads.size) + (random() % heads.size)] = 1;
    }
  }
}

class AttentionTest : public BackendTest {
 protected:
  // A GPU has only the head sizes of real models, and one type of pool.
  static Heads Either(const Heads& cpu_heads, int gpu_head_size) {
    Heads heads = cpu_heads;
    if (heads.dtype == DType::kF16) heads.dtype = GetParam().kv_dtypes.front();
    if (heads.dtype == DType::kBf16)
      heads.size = RoundUp(heads.size, GetParam().bf16_head_multiple);
    if (on_cpu()) return heads;
    heads.size = gpu_head_size;
    heads.dtype = operand_dtype();
    return heads;
  }

  // The CPU's reference has no slack for a key that is all but halfway between two halves.
  static double Tolerance(const Heads& heads) {
    return on_cpu() && heads.dtype == DType::kF16 ? 2e-4 : 3e-6;
  }

  // Makes a new pool that just holds a sequence for each input.
  void Start(const Heads& heads, const std::vector<HostTensor>& inputs) {
    std::vector<int> lengths(inputs.size());
    std::ranges::transform(inputs, lengths.begin(), &HostTensor::rows);
    int num_blocks = 0;
    sequences_.clear();
    for (std::vector<BlockId>& table : RandomBlockTables(lengths)) {
      num_blocks += static_cast<int>(table.size());
      sequences_.push_back({.qkv = inputs[sequences_.size()], .block_table = std::move(table)});
    }
    heads_ = heads;
    frequencies_ = UploadList(heads.Frequencies());
    rules_ = {.scale = heads.scale(), .window = heads.window, .slopes = UploadList(heads.Slopes())};
    kv_ = NewPool(num_blocks, heads.num_kv, heads.size, heads.dtype);
  }

  // Computes up to so many more tokens of each sequence, in one batch.
  void Step(const std::vector<int>& max_tokens, bool attend = true) {
    std::vector<BatchSequence> batch;
    std::vector<Sequence*> members;
    HostTensor rows;
    for (size_t i = 0; i < max_tokens.size(); ++i) {
      Sequence& sequence = sequences_[i];
      const int count = std::min(max_tokens[i], sequence.qkv.rows - sequence.num_computed);
      if (count == 0) continue;
      batch.push_back({.first_row = rows.rows,
                       .num_rows = count,
                       .position = sequence.num_computed,
                       .block_table = sequence.block_table.data()});
      members.push_back(&sequence);
      rows.Append(sequence.qkv.Rows(sequence.num_computed, count));
      sequence.num_computed += count;
    }
    if (batch.empty()) return;
    const HostTensor out = RunOps(batch, Upload(rows), attend);
    for (size_t i = 0; attend && i < batch.size(); ++i) {
      members[i]->out.Append(out.Rows(batch[i].first_row, batch[i].num_rows));
    }
  }

  // Puts the first tokens of one sequence in the pool, without the cost of their attention.
  void SkipTo(int index, int position) {
    std::vector<int> max_tokens(index + 1);
    while (sequence(index).num_computed < position) {
      max_tokens[index] =
          std::min(position - sequence(index).num_computed, capacity().max_num_batched_tokens);
      Step(max_tokens, /*attend=*/false);
    }
  }

  // The output for a sequence that is alone and in one chunk.
  HostTensor Prefill(const Heads& heads, const HostTensor& qkv) {
    Start(heads, {qkv});
    Step({qkv.rows});
    return sequence(0).out;
  }

  // Runs all the chunks in one step, each after its context.
  void ExpectChunksMatch(const Heads& heads, const std::vector<Chunk>& chunks, bool marked,
                         float deviation, double tolerance) {
    SCOPED_TRACE(testing::Message() << heads.num_kv << " x " << heads.group_size << " x "
                                    << heads.size << (marked ? ", marked" : ""));
    std::vector<HostTensor> inputs;
    std::vector<int> num_rows;
    for (const Chunk& chunk : chunks) {
      inputs.push_back(RandomTensor(chunk.length, heads.qkv_cols(), deviation));
      if (marked) MarkValues(heads, inputs.back(), random());
      num_rows.push_back(chunk.num_rows);
    }
    Start(heads, inputs);
    for (int i = 0; i < std::ssize(chunks); ++i) SkipTo(i, chunks[i].length - num_rows[i]);
    Step(num_rows);
    for (int i = 0; i < std::ssize(chunks); ++i) {
      const int first = chunks[i].length - num_rows[i];
      EXPECT_TRUE(Near(sequence(i).out, ReferenceAttention(heads, inputs[i], first), tolerance))
          << "the last " << num_rows[i] << " of " << chunks[i].length;
    }
  }

  // Computes each position from `first` on again, as a sequence of its own in the same blocks.
  HostTensor RepeatAsSingleRows(int first) {
    const HostTensor& qkv = sequence(0).qkv;
    std::vector<BatchSequence> batch;
    for (int position = first; position < qkv.rows; ++position) {
      batch.push_back({position - first, 1, position, sequence(0).block_table.data()});
    }
    return RunOps(batch, Upload(qkv.Rows(first, qkv.rows - first)), /*attend=*/true);
  }

  const Sequence& sequence(int index) const { return sequences_[index]; }

 private:
  HostTensor RunOps(Batch batch, Tensor qkv, bool attend) {
    const int num_turning = heads_.size - heads_.num_still;
    const Tensor angles =
        num_turning == 0 ? Tensor() : NewTensor(qkv.rows, num_turning, DType::kF32);
    const Tensor out = NewTensor(attend ? qkv.rows : 1, heads_.num_query() * heads_.size);
    Run({.batch = batch}, [&](const StepViews& step) {
      if (num_turning > 0) backend().RotaryAngles(step.batch, frequencies_, 1, angles);
      backend().RopeAndWriteKv(step.batch, angles, qkv, kv_);
      if (attend) backend().Attention(step.batch, qkv, kv_, rules_, out);
    });
    return Download(out);
  }

  Heads heads_;
  std::span<const float> frequencies_;
  AttentionRules rules_;
  KvLayer kv_;
  std::vector<Sequence> sequences_;
};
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
  const std::vector<Chunk> chunks = {{1, 1},   {40, 23}, {16, 1},  {2, 2},  {17, 1},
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
  const std::vector<Chunk> chunks = {{70, 70}, {1, 1},   {300, 50}, {288, 1},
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
  for (const Heads& heads : all_heads) {
    const std::vector<HostTensor> inputs = {RandomTensor(Affordable(540, 140), heads.qkv_cols()),
                                            RandomTensor(45, heads.qkv_cols()),
                                            RandomTensor(Affordable(300, 70), heads.qkv_cols())};
    UseThreads(1);
    const std::vector<HostTensor> expected = {Prefill(heads, inputs[0]), Prefill(heads, inputs[1]),
                                              Prefill(heads, inputs[2])};
    for (const int max_chunk : {1, 5, 90}) {
      UseThreads(max_chunk == 5 ? 5 : 2);
      Start(heads, inputs);
      std::uniform_int_distribution<int> chunk(0, max_chunk);
      while (sequence(0).num_computed < inputs[0].rows) {
        Step({chunk(random()), chunk(random()), chunk(random())});
      }
      Step({0, inputs[1].rows, inputs[2].rows});
      for (int i = 0; i < 3; ++i) EXPECT_TRUE(SameBits(sequence(i).out, expected[i])) << max_chunk;
    }
  }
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
