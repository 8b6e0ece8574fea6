// What a scheduler and its workers say to each other, free of any transport.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "common/ids.h"
#include "common/sampling_params.h"
#include "common/token_mask.h"

namespace cistern {

// A step is sent while the one before it runs, so that a worker never waits for the round trip.
inline constexpr int kMaxStepsUnderWay = 2;

// A sequence in full. From here on the worker appends each token that it samples by itself.
struct SequenceStart {
  std::vector<TokenId> tokens;  // The prompt, then whatever was generated before a preemption.
  int num_prompt_tokens = 0;
  int choice = 0;
  SamplingParams sampling;
  int num_top_prompt_logprobs = 0;
};

// One sequence's share of a step: compute tokens [position, position + num_tokens).
struct Chunk {
  SequenceId sequence;

  // Only in a sequence's first chunk. Its `new_blocks` then cover all of `start->tokens`, and its
  // `position` is a whole number of blocks: those before it are prefix cache hits.
  std::optional<SequenceStart> start;
  std::vector<BlockId> new_blocks;  // To append to the block table.

  int position = 0;
  int num_tokens = 0;

  // Score prompt tokens [score_position, score_position + num_scored). The logits for the token at
  // p come from computing the one at p - 1, which is in this chunk.
  int score_position = 0;
  int num_scored = 0;

  // Choose the next token. Only when the chunk ends at the last known token.
  bool sample = false;

  // Choose it from a mask, which follows the step in its StepMasks.
  bool masked = false;
};

struct StepPlan {
  Epoch epoch;
  StepId step;
  std::vector<Chunk> chunks;
};

// A mask depends on the token that the step before samples, so it is sent after its own step, and a
// worker waits for it only before it samples. They are sent for each step that has a masked chunk,
// once every earlier step has been answered.
struct StepMasks {
  Epoch epoch;
  StepId step;

  // For each masked chunk, in the plan's order. A null one allows every token: its mask was late,
  // and the scheduler throws its result away.
  std::vector<TokenMask> masks;
};

struct ChunkResult {
  // False if any logits that the chunk needed were not finite. Its entries then mean nothing, and
  // nor do those of a chunk that was sent before this was known.
  bool finite = true;
  int num_logprobs = 0;
};

struct StepResult {
  StepId step;
  std::vector<ChunkResult> chunks;  // In the plan's order.

  // Each chunk's entries in turn: a position for each scored token, then one for the sampled token.
  std::vector<TokenLogprob> logprobs;
};

// The argument of FinishAndRelease.
struct Release {
  Epoch epoch;
  StepId after_step;  // The last step sent that names any of the sequences.
  std::vector<SequenceId> sequences;
};

// A worker's position among the ranks, for one epoch.
struct Membership {
  int rank = 0;
  std::string host = "127.0.0.1";  // Its own address, where the other ranks can reach it.

  // For connecting; and for each collective on the CPU, or each step on a GPU.
  std::chrono::milliseconds timeout = std::chrono::minutes(1);
};

// What a worker reports from its own accounting.
struct WorkerState {
  int pid = 0;
  std::string device;
  int num_sequences = 0;
  int num_blocks_held = 0;
  StepId last_step;
};

}  // namespace cistern
