#include "scheduler/core/sequence.h"

#include <algorithm>
#include <utility>

namespace cistern {

Sequence::Sequence(ChoiceId key, const Task& task, int choice, const Tenant& tenant)
    : key_(key),
      task_(&task),
      choice_(choice),
      tenant_(tenant),
      next_score_position_(task.scoring && choice == 0 ? task.scoring->start
                                                       : num_prompt_tokens()) {}

// The cache holds no logits, so the token before the first one to score or sample is computed.
int Sequence::MaxHits() const {
  const int first_needing_logits =
      next_score_position_ < num_prompt_tokens() ? next_score_position_ : num_tokens();
  return (first_needing_logits - 1) / kBlockSize;
}

std::vector<CachedBlock> Sequence::FindHits(const BlockPool& pool) const {
  std::vector<CachedBlock> hits;
  PrefixId parent;
  for (int index = 0; index < MaxHits(); ++index) {
    const std::optional<CachedBlock> hit = pool.Find(KeyOf(index, parent));
    if (!hit) break;
    hits.push_back(*hit);
    parent = hit->prefix;
  }
  return hits;
}

bool Sequence::WouldHit(const Sequence& other, int block_index) const {
  return block_index < MaxHits() && KeyOf(block_index, {}) == other.KeyOf(block_index, {});
}

void Sequence::Admit(SequenceId id, const std::vector<CachedBlock>& hits, BlockPool& pool) {
  Admission& admission = admission_.emplace(Admission{.id = id});
  admission.blocks.reserve(BlocksFor(num_prompt_tokens() + task_->max_tokens));

  // The hits come first, or allocating could evict them.
  for (const CachedBlock& hit : hits) {
    pool.Share(hit.block);
    admission.blocks.push_back(hit.block);
    admission.published_prefix = hit.prefix;
    admission.num_computed_tokens += kBlockSize;
  }
  admission.num_planned_tokens = admission.num_computed_tokens;
  while (NeedsBlock()) AddBlock(pool.Allocate());
}

Admission Sequence::TakeAdmission() { return *std::exchange(admission_, std::nullopt); }

int Sequence::NumTokensToPlan() const {
  const int num_awaited = admission_->num_awaited_tokens;
  if (num_awaited > 0 && std::ssize(generated_) + num_awaited == task_->max_tokens) return 0;
  return num_tokens() + num_awaited - admission_->num_planned_tokens;
}

bool Sequence::NeedsBlock() const {
  return std::ssize(admission_->blocks) <
         BlocksFor(admission_->num_planned_tokens + NumTokensToPlan());
}

Chunk Sequence::PlanChunk(StepId step, int num_chunk_tokens) {
  Admission& admission = *admission_;
  Chunk chunk{
      .sequence = admission.id,
      .new_blocks = {admission.blocks.begin() + admission.num_blocks_sent, admission.blocks.end()},
      .position = admission.num_planned_tokens,
      .num_tokens = num_chunk_tokens,
      .sample = num_chunk_tokens == NumTokensToPlan() && task_->max_tokens > 0};
  chunk.masked = chunk.sample && task_->constrained;
  if (admission.num_blocks_sent == 0) chunk.start = Start();

  // A chunk that is still under way scores up to this one's first token.
  const int score_start = std::max(next_score_position_, chunk.position + 1);
  const int score_end = std::min(chunk.position + num_chunk_tokens + 1, num_prompt_tokens());
  if (score_start < score_end) {
    chunk.score_position = score_start;
    chunk.num_scored = score_end - score_start;
  }
  admission.num_planned_tokens += num_chunk_tokens;
  if (chunk.sample) ++admission.num_awaited_tokens;
  admission.num_blocks_sent = static_cast<int>(admission.blocks.size());
  admission.last_step = step;
  return chunk;
}

std::optional<Ending> Sequence::ApplyChunk(const ChunkSpan& chunk, std::optional<TokenId> sampled,
                                           BlockPool& pool) {
  Admission& admission = *admission_;
  admission.num_computed_tokens += chunk.num_tokens;
  next_score_position_ += chunk.num_scored;
  const int num_full_blocks = admission.num_computed_tokens / kBlockSize;
  for (int index = chunk.position / kBlockSize; index < num_full_blocks; ++index) {
    admission.published_prefix =
        pool.Publish(KeyOf(index, admission.published_prefix), admission.blocks[index]);
  }
  if (admission.num_computed_tokens < num_tokens()) return std::nullopt;

  if (sampled) {
    --admission.num_awaited_tokens;
    generated_.push_back(*sampled);
    const std::vector<TokenId>& stop_tokens = task_->sampling->stop_tokens;
    if (std::ranges::find(stop_tokens, *sampled) != stop_tokens.end()) return Ending::kStopToken;
  }
  if (std::cmp_equal(generated_.size(), task_->max_tokens)) return Ending::kLength;
  return std::nullopt;
}

TokenId Sequence::TokenAt(int position) const {
  return position < num_prompt_tokens() ? task_->prompt[position]
                                        : generated_[position - num_prompt_tokens()];
}

BlockKey Sequence::KeyOf(int block_index, PrefixId parent) const {
  BlockKey key{.tenant = tenant_, .parent = parent};
  for (int i = 0; i < kBlockSize; ++i) key.tokens[i] = TokenAt(block_index * kBlockSize + i);
  return key;
}

SequenceStart Sequence::Start() const {
  SequenceStart start{.num_prompt_tokens = num_prompt_tokens(),
                      .choice = choice_,
                      .sampling = *task_->sampling,
                      .num_top_prompt_logprobs = task_->scoring ? task_->scoring->num_top : 0};
  start.sampling.rules.seed = task_->seed;
  start.tokens.reserve(num_tokens());
  start.tokens.assign(task_->prompt.begin(), task_->prompt.end());
  start.tokens.insert(start.tokens.end(), generated_.begin(), generated_.end());
  return start;
}

}  // namespace cistern
