// What ops work on. None of these owns the memory that it points to.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "common/dtype.h"
#include "common/ids.h"
#include "common/model/layer_kinds.h"
#include "common/sampling_params.h"

namespace cistern {

// Activations, one row for each token.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int rows = 0;
  int cols = 0;

  Tensor Rows(int first, int count) const {
    return {data + (ptrdiff_t{first} * cols * BytesOf(dtype)), dtype, count, cols};
  }
};

// A [rows, cols] weight matrix, one row for each output, in an order that only the back end knows.
// It takes PackedMatrixBytes(), from common/model/buffer_sizes.h, and starts as zeros.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::kBf16;
  int rows = 0;
  int cols = 0;

  // If this is one rank's share of a matrix over the vocabulary: the rows of the whole.
  int whole_rows = 0;

  // A head may have a factor for each row, padding included, which multiplies that token's logit.
  const float* row_factors = nullptr;
};

struct Norm {
  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  std::span<const float> scale;
  std::span<const float> shift;  // For kLayer alone.
};

// What attention or an MLP adds to the residual stream. Without data it is nothing.
struct ResidualDelta {
  Tensor values;
  std::span<const float> norm_scale;  // If there is one, the values pass through an RMS norm first.
};

// A query's score for a key is their product times `scale`, less its head's slope times the
// distance between them.
struct AttentionRules {
  constexpr int FirstVisible(int position) const { return std::max(0, position + 1 - window); }

  float scale = 1;
  int window = kWholeContext;     // How many tokens a query sees, its own included.
  std::span<const float> slopes;  // ALiBi's, one for each query head. Empty if there are none.
};

// One layer's keys and values. Block b takes the 2 * num_kv_heads * head_size * kBlockSize numbers
// that start at b times that many, in an order that only the back end knows.
struct KvLayer {
  std::byte* data = nullptr;
  DType dtype = DType::kF16;
  int num_kv_heads = 0;
  int head_size = 0;  // On the CPU, any even number up to kMaxHeadSize.
};

inline constexpr int kMaxHeadSize = 512;

// One sequence's rows in a step.
struct BatchSequence {
  int first_row = 0;
  int num_rows = 0;
  int position = 0;                      // Of its first row. The others follow on.
  const BlockId* block_table = nullptr;  // Covers position + num_rows tokens.
};

// The sequences of a step, in row order and without gaps.
using Batch = std::span<const BatchSequence>;

// A row of logits to score.
struct ScoreRow {
  TokenId target = 0;
  int num_top = 0;
};

// A row of logits to draw a token from.
struct SampleRow {
  SamplingRules rules;
  std::span<const LogitBias> logit_bias;  // No token twice.
  std::span<const TokenId> banned_tokens;
  int choice = 0;
  int num_top = 0;

  // For the penalties: the token at position p is at index
  // block_table[p / kBlockSize] * kBlockSize + p % kBlockSize of the pool's tokens.
  const BlockId* block_table = nullptr;
  int num_prompt_tokens = 0;
  int position = 0;  // Of the token to draw: the number of tokens before it.
};

// What Score or Sample found for one row.
struct RowLogprobs {
  bool finite = true;  // Whether every logit was. If not, `chosen.token` is still a valid id.
  TokenLogprob chosen;
  TokenLogprob
      top[kMaxTopLogprobs];  // The first `num_top` are set; that is at most the vocabulary.
};

// All that differs from one step to the next.
struct StepViews {
  Batch batch;
  std::span<const TokenId> tokens;  // One for each row.

  // Which rows go through the head, what is asked of each, and where the answer goes.
  std::span<const int> scored_rows;
  std::span<const ScoreRow> score_requests;
  std::span<RowLogprobs> scored;

  std::span<const int> sampled_rows;
  std::span<const SampleRow> sample_requests;
  std::span<RowLogprobs> sampled;
};

}  // namespace cistern
