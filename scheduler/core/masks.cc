// How the masks of constrained sequences reach their steps.
#include <algorithm>
#include <utility>

#include "scheduler/core/scheduler.h"

namespace cistern {

std::optional<std::span<const TokenId>> Scheduler::TokensToMask(ChoiceId choice) const {
  const auto found = entries_.find(choice);
  if (found == entries_.end() || found->second.mask_wait.mask() != nullptr) return std::nullopt;
  return found->second.sequence.generated();
}

void Scheduler::SetMask(ChoiceId choice, TokenMask mask, bool was_slow) {
  Entry& entry = entries_.at(choice);
  entry.mask_wait.SetMask(std::move(mask));
  if (was_slow) entry.mask_wait.CountSlowMask();
  Requeue(entry);
}

std::optional<StepMasks> Scheduler::TakeMasks() {
  if (!owes_masks()) return std::nullopt;
  SentStep& step = under_way_.front();
  if (std::ranges::any_of(step.chunks, [this](const Planned& each) { return IsLate(each); })) {
    return std::nullopt;
  }
  StepMasks masks{.epoch = plan_.epoch, .step = step.id};
  for (const Planned& planned : step.chunks) {
    if (!planned.masked) continue;
    const Entry* entry = FindRunning(planned);
    masks.masks.push_back(entry == nullptr ? nullptr : entry->mask_wait.mask());
  }
  step.owes_masks = false;
  return masks;
}

// The workers will sample a token that the grammar may not allow, and go on from it in the step
// ahead. So the sequence starts again from the tokens that are known, as after a preemption.
int Scheduler::DropLateChunks() {
  int num_dropped = 0;
  for (const Planned& planned : under_way_.front().chunks) {
    if (!IsLate(planned)) continue;
    Entry& entry = *FindRunning(planned);
    entry.mask_wait.CountSlowMask();
    BeginRelease(entry);
    Requeue(entry);
    ++num_dropped;
  }
  return num_dropped;
}

bool Scheduler::IsLate(const Planned& planned) const {
  const Entry* entry = planned.masked ? FindRunning(planned) : nullptr;
  return entry != nullptr && entry->mask_wait.mask() == nullptr;
}

bool Scheduler::AwaitsMask(const Entry& entry) {
  return entry.mask_wait.needs_mask_first() && entry.sequence.task().constrained &&
         (entry.mask_wait.mask() == nullptr || entry.sequence.is_being_sampled());
}

}  // namespace cistern
