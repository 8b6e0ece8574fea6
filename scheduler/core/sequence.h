#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/step.h"
#include "scheduler/core/block_pool.h"
#include "scheduler/core/task.h"

namespace cistern {

// Rises with each request accepted, so a lower id is an older request.
using RequestId = Id<struct RequestTag, uint64_t>;

// One choice of one request, through any number of preemptions. Orders by age.
struct ChoiceId {
  RequestId request;
  int choice = 0;  // Counted through all of the request's prompts.

  friend auto operator<=>(const ChoiceId&, const ChoiceId&) = default;
};

enum class Ending : uint8_t { kStopToken, kLength, kNotFinite };

// What a sequence has while the workers have a slot for it.
struct Admission {
  SequenceId id;
  std::vector<BlockId> blocks;
  int num_blocks_sent = 0;
  int num_computed_tokens = 0;
  int num_planned_tokens = 0;  // Computed, or in a step that is under way.
  // Tokens that those steps will sample. The workers will know them before the scheduler does.
  int num_awaited_tokens = 0;
  PrefixId published_prefix;  // The prefix that ends with its last full block.
  StepId last_step;           // The last step that was sent with this sequence.
};

// What the scheduler must remember of a chunk until its result has come.
struct ChunkSpan {
  int position = 0;
  int num_tokens = 0;
  int num_scored = 0;
};

// One choice being computed. It has a number of tokens known and a number computed, and a step
// closes the gap between them. Prefill, decode and recomputation differ only in the size of that
// gap.
class Sequence {
 public:
  // `task` must outlive the sequence. `choice` counts within the task.
  Sequence(ChoiceId key, const Task& task, int choice, const Tenant& tenant);

  ChoiceId key() const { return key_; }
  const Task& task() const { return *task_; }

  int num_prompt_tokens() const { return static_cast<int>(task_->prompt.size()); }
  int num_tokens() const { return num_prompt_tokens() + static_cast<int>(generated_.size()); }
  std::span<const TokenId> generated() const { return generated_; }
  void ReserveGenerated(int num_tokens) { generated_.reserve(num_tokens); }

  // The longest run of cached blocks that it can start from.
  std::vector<CachedBlock> FindHits(const BlockPool& pool) const;

  // Whether its block of this index could be a hit, and has the tokens of `other`'s.
  bool WouldHit(const Sequence& other, int block_index) const;

  // Takes the hits, and new blocks for the rest of its tokens. The pool must have enough available.
  void Admit(SequenceId id, const std::vector<CachedBlock>& hits, BlockPool& pool);
  bool admitted() const { return admission_.has_value(); }
  bool is_admitted_as(SequenceId id) const { return admitted() && admission_->id == id; }
  bool is_being_sampled() const { return admitted() && admission_->num_awaited_tokens > 0; }
  Admission TakeAdmission();

  // The rest are for an admitted sequence.

  int num_computed_tokens() const { return admission_->num_computed_tokens; }
  bool is_under_way() const { return admission_->num_planned_tokens > num_computed_tokens(); }

  // These two assume that no step under way will end the sequence with a stop token.
  int NumTokensToPlan() const;
  bool NeedsBlock() const;

  void AddBlock(BlockId block) { admission_->blocks.push_back(block); }

  // Its share of a step, with whatever the workers have not yet been told.
  Chunk PlanChunk(StepId step, int num_chunk_tokens);

  // Takes in a chunk that was computed, with the token that it sampled if it did, and publishes
  // the blocks that it filled.
  std::optional<Ending> ApplyChunk(const ChunkSpan& chunk, std::optional<TokenId> sampled,
                                   BlockPool& pool);

 private:
  int MaxHits() const;
  TokenId TokenAt(int position) const;
  BlockKey KeyOf(int block_index, PrefixId parent) const;
  SequenceStart Start() const;

  ChoiceId key_;
  const Task* task_;
  int choice_;
  Tenant tenant_;
  std::vector<TokenId> generated_;
  int next_score_position_;  // The prompt's length once nothing is left to score.
  std::optional<Admission> admission_;
};

}  // namespace cistern
