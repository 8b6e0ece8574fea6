// What goes into a step. Age decides everything, so the oldest sequence that is not paused can
// always take what it needs from the others; since it fits the pool alone, it finishes.
#include <algorithm>
#include <ranges>
#include <utility>

#include "scheduler/core/scheduler.h"

namespace cistern {
namespace {

// The size of a sequence's start in a step's message, counted in token ids.
int StartSize(const Sequence& sequence) {
  const SamplingParams& sampling = *sequence.task().sampling;
  return sequence.num_tokens() +
         static_cast<int>(2 * sampling.logit_bias.size() + sampling.stop_tokens.size());
}

}  // namespace

const StepPlan* Scheduler::Plan() {
  // While any sequence is suspected of a crash, steps go one at a time. Otherwise the next crash
  // could have been caused by either step.
  const bool is_ahead = !under_way_.empty();
  if (!epoch_is_live_ || std::cmp_equal(under_way_.size(), kMaxStepsUnderWay) ||
      (is_ahead && !suspects_.empty())) {
    return nullptr;
  }
  started_.clear();
  plan_.chunks.clear();
  on_trial_ = ChooseTrial();

  const bool all_have_room = GrowRunning();
  if (is_ahead && !all_have_room) return nullptr;
  planned_.reserve(running_.size());
  const int token_budget = PlanRunning(capacity_.max_num_batched_tokens);
  if (all_have_room) PlanWaiting(token_budget);

  if (planned_.empty()) return nullptr;
  const bool owes_masks = std::ranges::any_of(planned_, &Planned::masked);
  under_way_.push_back({++plan_.step, std::exchange(planned_, {}), owes_masks});
  ++num_steps_;
  return &plan_;
}

// Suspects run first and one at a time, so that the next crash can be blamed on one sequence.
Scheduler::Entry* Scheduler::ChooseTrial() const {
  for (const auto& [choice, entry] : suspects_) {
    if (!entry->paused && !AwaitsMask(*entry)) return entry;
  }
  return nullptr;
}

bool Scheduler::IsPaused(const Entry& entry) const {
  return on_trial_ != nullptr ? &entry != on_trial_ : entry.paused;
}

Scheduler::Entry* Scheduler::NextToAdmit() const {
  if (on_trial_ != nullptr) return on_trial_->sequence.admitted() ? nullptr : on_trial_;
  return waiting_.empty() ? nullptr : waiting_.begin()->second;
}

// Gives a block to each sequence that has filled its last one. Preempted blocks cannot be used
// until the workers acknowledge, so a sequence that finds none skips this step, and claims a block
// that is being released. Returns false if any sequence had to skip. While another step is under
// way, this preempts nothing: that step may end some sequences, and its results belong to the
// sequences as they are admitted now.
bool Scheduler::GrowRunning() {
  int num_claims = 0;
  // Preempting erases other sequences from the queue, which leaves this iterator valid.
  for (const auto& [choice, entry] : running_) {
    if (IsPaused(*entry) || !entry->sequence.NeedsBlock()) continue;
    if (pool_.num_available() > 0) {
      entry->sequence.AddBlock(pool_.Allocate());
      continue;
    }
    if (!under_way_.empty()) return false;
    ++num_claims;
    while (pool_.counts().releasing < num_claims) {
      Entry* victim = YoungestPaused();
      if (victim == nullptr) victim = running_.rbegin()->second;
      if (victim == entry) break;  // The youngest keeps what it has until an older one needs it.
      Preempt(*victim);
    }
  }
  return num_claims == 0;
}

// Every sequence gets one token before any gets two, so a long prompt never stalls a stream.
// Returns what is left of the budget.
int Scheduler::PlanRunning(int token_budget) {
  auto ready = running_ | std::views::values | std::views::filter([this](const Entry* entry) {
                 return !IsPaused(*entry) && entry->sequence.NumTokensToPlan() > 0 &&
                        !entry->sequence.NeedsBlock() && !AwaitsMask(*entry);
               });
  int num_behind = static_cast<int>(std::ranges::distance(ready));
  for (Entry* entry : ready) {
    if (token_budget == 0) break;
    --num_behind;
    const int share = std::max(1, token_budget - num_behind);
    const int num_tokens = std::min(share, entry->sequence.NumTokensToPlan());
    AddChunk(*entry, num_tokens);
    token_budget -= num_tokens;
  }
  return token_budget;
}

// Nothing overtakes the head of the queue, so a long prompt is not starved by short ones.
void Scheduler::PlanWaiting(int token_budget) {
  int start_budget = capacity_.max_start_tokens();
  while (token_budget > 0 && NextToAdmit() != nullptr) {
    Entry& entry = *NextToAdmit();
    if (entry.sequence.num_tokens() > start_budget) return;
    const bool has_slot = std::ssize(running_) < capacity_.max_num_seqs &&
                          std::ssize(running_) + std::ssize(releasing_) < capacity_.num_slots();
    const auto hits = has_slot ? entry.sequence.FindHits(pool_) : std::vector<CachedBlock>();
    if (has_slot && IsBeingFilledFor(entry.sequence, static_cast<int>(hits.size()))) return;
    if (!has_slot || !TryAdmit(entry, hits)) {
      // The blocks that are being released may be enough. If not, a later plan comes back here.
      Entry* paused = releasing_.empty() ? YoungestPaused() : nullptr;
      if (paused != nullptr && !paused->sequence.is_under_way()) Preempt(*paused);
      return;
    }
    const int num_tokens = std::min(token_budget, entry.sequence.NumTokensToPlan());
    AddChunk(entry, num_tokens);
    start_budget -= StartSize(entry.sequence);
    token_budget -= num_tokens;
  }
}

// Whether a step under way is filling a block that the sequence would hit if it waited for that.
bool Scheduler::IsBeingFilledFor(const Sequence& sequence, int block_index) const {
  const int end = (block_index + 1) * kBlockSize;
  const auto fills_it = [&](const Planned& planned) {
    const auto [position, num_tokens, num_scored] = planned.span;
    if (position >= end || position + num_tokens < end) return false;
    const Entry* filler = FindRunning(planned);
    return filler != nullptr && sequence.WouldHit(filler->sequence, block_index);
  };
  return !under_way_.empty() && std::ranges::any_of(under_way_.back().chunks, fills_it);
}

bool Scheduler::TryAdmit(Entry& entry, const std::vector<CachedBlock>& hits) {
  Sequence& sequence = entry.sequence;
  const auto num_held_hits = std::ranges::count_if(
      hits, [this](const CachedBlock& hit) { return !pool_.IsAvailable(hit.block); });
  // A spare block for each running sequence keeps the newcomer from being preempted at once.
  const auto num_needed = BlocksFor(sequence.num_tokens()) - num_held_hits + std::ssize(planned_);
  if (num_needed > pool_.num_available()) return false;

  sequence.Admit(++last_sequence_id_, hits, pool_);
  running_.insert(waiting_.extract(sequence.key()));
  if (!std::exchange(entry.started, true)) {
    started_.push_back({.choice = sequence.key(),
                        .num_prompt_tokens = sequence.num_prompt_tokens(),
                        .num_cached_tokens = sequence.num_computed_tokens()});
  }
  return true;
}

void Scheduler::AddChunk(Entry& entry, int num_tokens) {
  const StepId step(plan_.step.value() + 1);
  const Chunk& chunk = plan_.chunks.emplace_back(entry.sequence.PlanChunk(step, num_tokens));
  const Task& task = entry.sequence.task();
  Planned& planned =
      planned_.emplace_back(Planned{.choice = entry.sequence.key(),
                                    .sequence = chunk.sequence,
                                    .span = {chunk.position, chunk.num_tokens, chunk.num_scored},
                                    .masked = chunk.masked});
  if (chunk.num_scored > 0) {
    planned.num_scored_logprobs = chunk.num_scored * LogprobsPerPosition(task.scoring->num_top);
  }
  if (chunk.sample) {
    planned.num_sampled_logprobs = LogprobsPerPosition(task.sampling->num_top_logprobs);
  }
  if (chunk.masked) entry.mask_wait.CountPlannedToken();
}

Scheduler::Entry* Scheduler::YoungestPaused() const {
  for (const auto& [choice, entry] : std::views::reverse(running_)) {
    if (IsPaused(*entry)) return entry;
  }
  return nullptr;
}

}  // namespace cistern
