// The records that a worker keeps of its sequences and blocks. Only the worker uses them. They are
// in this folder because the memory plan counts them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/ids.h"
#include "common/sampling_params.h"

namespace cistern {

// A worker's state for one sequence. The tokens are stored by block, in BlockAccounting, and the
// lists are in arrays of their own, so that all the slots of a step fit in a few pages.
struct Slot {
  StepId last_step;                // The last step that included it. That may still be running.
  BlockId* block_table = nullptr;  // Long enough for max_model_len tokens.
  int num_blocks = 0;
  int num_known_tokens = 0;
  int num_computed_tokens = 0;
  int num_prompt_tokens = 0;

  // The token that was sampled last. It waits here for the next chunk, which may bring its block.
  std::optional<TokenId> pending_token;

  SamplingRules rules;
  int choice = 0;
  int min_tokens = 0;
  int num_top_logprobs = 0;
  int num_top_prompt_logprobs = 0;
  std::span<LogitBias> logit_bias;  // The used part of an array of kMaxLogitBiases.
  std::span<TokenId> stop_tokens;   // The used part of an array of kMaxStopTokens.

  std::span<const BlockId> blocks() const { return {block_table, static_cast<size_t>(num_blocks)}; }
};

// An entry of the sorted index that finds a sequence's slot.
struct SlotIndexEntry {
  SequenceId sequence;
  Slot* slot = nullptr;
};

// A worker's state for one KV block.
struct BlockRecord {
  // A hash of every token from the start of the sequence to the end of the block. Zero until the
  // block is filled.
  uint64_t fingerprint = 0;
  int num_holders = 0;
};

}  // namespace cistern
