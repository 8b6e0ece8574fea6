#pragma once

#include <optional>
#include <span>

#include "common/ids.h"
#include "common/sampling_params.h"

namespace cistern {

// All that a worker keeps for one sequence. Its tokens are in its blocks' share of BlockAccounting
// and its lists lie apart, so that all the slots of a step fit in a few pages.
struct Slot {
  StepId last_step;                // The last that named it, which may still be running.
  BlockId* block_table = nullptr;  // Has room for max_model_len tokens.
  int num_blocks = 0;
  int num_known_tokens = 0;
  int num_computed_tokens = 0;
  int num_prompt_tokens = 0;

  // The last known token, from when it is sampled until its chunk comes: it may need a new block.
  std::optional<TokenId> pending_token;

  SamplingRules rules;
  int choice = 0;
  int min_tokens = 0;
  int num_top_logprobs = 0;
  int num_top_prompt_logprobs = 0;
  std::span<LogitBias> logit_bias;  // At the start of room for kMaxLogitBiases.
  std::span<TokenId> stop_tokens;   // Likewise for kMaxStopTokens.

  std::span<const BlockId> blocks() const { return {block_table, static_cast<size_t>(num_blocks)}; }
};

}  // namespace cistern
