// Runs RotaryAngles, RopeAndWriteKv and Attention together, as the decoder does. Every pool has
// shuffled blocks, and NaN in each slot that has not been written.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "tests/kernels/attention_reference.h"
#include "tests/kernels/backend_fixture.h"

namespace cistern {

struct AttendingSequence {
  HostTensor qkv;  // For all of its positions, before rotation.
  std::vector<BlockId> block_table;
  int num_computed = 0;
  HostTensor out;  // For the positions that have attended.
};

// The last rows of a sequence.
struct LastRows {
  int length = 0;
  int num_rows = 0;
};

// Gives each token a value with a single 1, in a random place. An output is then a sum of a few
// probabilities. While there are well under a hundred, even bf16 shows that one is missing.
inline void MarkValues(const Heads& heads, HostTensor& qkv, std::mt19937& random) {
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
    if (heads.codes) capacity().kv_format = *heads.codes;
    kv_ = NewPool(num_blocks, heads.num_kv, heads.size,
                  heads.codes.value_or(KvFormatOf(heads.dtype)));
  }

  // Computes up to so many more tokens of each sequence, in one batch.
  void Step(const std::vector<int>& max_tokens, bool attend = true) {
    std::vector<BatchSequence> batch;
    std::vector<AttendingSequence*> members;
    HostTensor rows;
    for (size_t i = 0; i < max_tokens.size(); ++i) {
      AttendingSequence& sequence = sequences_[i];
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
  void ExpectChunksMatch(const Heads& heads, const std::vector<LastRows>& chunks, bool marked,
                         float deviation, double tolerance) {
    SCOPED_TRACE(testing::Message() << heads.num_kv << " x " << heads.group_size << " x "
                                    << heads.size << (marked ? ", marked" : ""));
    std::vector<HostTensor> inputs;
    std::vector<int> num_rows;
    for (const LastRows& chunk : chunks) {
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

  // Three sequences, in random chunks and on any number of threads, give the bits of their
  // prefills.
  void ExpectSameBitsInAnySteps(const Heads& heads) {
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

  // Computes each position from `first` on again, as a sequence of its own in the same blocks.
  HostTensor RepeatAsSingleRows(int first) {
    const HostTensor& qkv = sequence(0).qkv;
    std::vector<BatchSequence> batch;
    for (int position = first; position < qkv.rows; ++position) {
      batch.push_back({position - first, 1, position, sequence(0).block_table.data()});
    }
    return RunOps(batch, Upload(qkv.Rows(first, qkv.rows - first)), /*attend=*/true);
  }

  const AttendingSequence& sequence(int index) const { return sequences_[index]; }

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
  std::vector<AttendingSequence> sequences_;
};

}  // namespace cistern
