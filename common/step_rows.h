// What a worker gives its back end for each sequence and row of a step, and what it gets back. They
// are in this folder because the memory plan counts them.
#pragma once

#include <span>

#include "common/ids.h"
#include "common/sampling_params.h"

namespace cistern {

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

}  // namespace cistern
