// The scheduler's accounting: how sequences come, go and move between queues. The choices of what
// to run are in policy.cc.
#include "scheduler/core/scheduler.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "common/check.h"

namespace cistern {
namespace {

// A tenant that only the choices of one prompt belong to.
Tenant PrivateTenant(ChoiceId first) {
  Tenant tenant{};
  const std::array<uint64_t, 2> words = {first.request.value(),
                                         static_cast<uint64_t>(first.choice)};
  std::memcpy(tenant.data(), words.data(), sizeof(words));
  return tenant;
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, Epoch epoch, CacheOptions cache)
    : capacity_(capacity),
      share_across_prompts_(cache.keep_idle_blocks),
      pool_(capacity.num_blocks, cache),
      unsent_release_{.epoch = epoch},
      plan_{.epoch = epoch} {
  CISTERN_CHECK(BlocksFor(capacity.max_model_len) <= capacity.num_blocks);
}

int64_t Scheduler::MemoryBytes(const Capacity& capacity) {
  const int64_t block_table_bytes = int64_t{sizeof(BlockId)} * BlocksFor(capacity.max_model_len);
  return BlockPool::MemoryBytes(capacity.num_blocks) + capacity.num_slots() * block_table_bytes;
}

void Scheduler::Add(RequestId request, std::span<const Task> tasks) {
  // The entry, its three tree nodes and the allocator's headers.
  static_assert(sizeof(Entry) + 192 <= kBytesPerSequence);
  ChoiceId key{request, 0};
  for (const Task& task : tasks) {
    CISTERN_CHECK(!task.prompt.empty() && capacity_.Fits(std::ssize(task.prompt), task.max_tokens));
    const Tenant tenant = share_across_prompts_ ? task.tenant : PrivateTenant(key);
    for (int choice = 0; choice < task.num_choices; ++choice, ++key.choice) {
      const auto [added, is_new] =
          entries_.emplace(key, Entry{.sequence = Sequence(key, task, choice, tenant),
                                      .held = choice > 0,
                                      .holds_others = choice == 0});
      CISTERN_CHECK(is_new);
      Requeue(added->second);
    }
  }
}

void Scheduler::Finish(ChoiceId choice) {
  const auto found = entries_.find(choice);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  LetOthersStart(entry);
  if (entry.sequence.admitted()) BeginRelease(entry);
  waiting_.erase(choice);
  suspects_.erase(choice);
  entries_.erase(found);
}

void Scheduler::SetPaused(ChoiceId choice, bool paused) {
  const auto found = entries_.find(choice);
  if (found == entries_.end()) return;
  found->second.paused = paused;
  Requeue(found->second);
}

void Scheduler::ReserveTokens(ChoiceId choice, int num_tokens) {
  const auto found = entries_.find(choice);
  if (found != entries_.end()) found->second.sequence.ReserveGenerated(num_tokens);
}

absl::StatusOr<std::vector<StepProgress>> Scheduler::Apply(const StepResult& result) {
  RETURN_IF_ERROR(CheckShape(result));
  const std::vector<Planned> chunks = std::move(under_way_.front().chunks);
  under_way_.pop_front();
  std::vector<StepProgress> all_progress;
  all_progress.reserve(chunks.size());
  std::span<const TokenLogprob> unread = result.logprobs;
  for (size_t i = 0; i < chunks.size(); ++i) {
    const Planned& planned = chunks[i];
    StepProgress progress{
        .choice = planned.choice,
        .num_computed_tokens = planned.span.num_tokens,
        .scored = unread.first(planned.num_scored_logprobs),
        .sampled = unread.subspan(planned.num_scored_logprobs, planned.num_sampled_logprobs)};
    unread = unread.subspan(result.chunks[i].num_logprobs);

    Entry* const running = FindRunning(planned);
    if (running == nullptr) continue;
    Entry& entry = *running;
    if (result.chunks[i].finite) {
      std::optional<TokenId> sampled;
      if (!progress.sampled.empty()) sampled = progress.sampled.front().token;
      progress.ending = entry.sequence.ApplyChunk(planned.span, sampled, pool_);
      if (sampled) {
        entry.mask_wait.SetMask(nullptr);
        LetOthersStart(entry);
      }
      entry.suspicion.CountSuccess(entry.sequence.num_computed_tokens());
      if (!entry.suspicion.suspect()) suspects_.erase(planned.choice);
    } else {
      progress = {.choice = planned.choice, .ending = Ending::kNotFinite};
    }
    if (progress.ending) Finish(planned.choice);
    all_progress.push_back(progress);
  }
  return all_progress;
}

absl::Status Scheduler::CheckShape(const StepResult& result) const {
  const auto mismatch = [&result] {
    return absl::InternalError(
        fmt::format("the reply to step {} does not answer its plan", result.step.value()));
  };
  if (under_way_.empty()) return mismatch();
  const std::vector<Planned>& chunks = under_way_.front().chunks;
  if (result.step != oldest_step() || result.chunks.size() != chunks.size()) return mismatch();
  size_t num_logprobs = 0;
  for (size_t i = 0; i < chunks.size(); ++i) {
    const int expected = chunks[i].num_scored_logprobs + chunks[i].num_sampled_logprobs;
    if (result.chunks[i].num_logprobs != expected) return mismatch();
    num_logprobs += expected;
  }
  return num_logprobs == result.logprobs.size() ? absl::OkStatus() : mismatch();
}

std::optional<Release> Scheduler::TakeRelease() {
  if (unsent_release_.sequences.empty()) return std::nullopt;
  return std::exchange(unsent_release_, Release{.epoch = plan_.epoch});
}

void Scheduler::Acknowledge(const Release& release) {
  for (const SequenceId sequence : release.sequences) {
    if (const auto node = releasing_.extract(sequence)) pool_.EndRelease(node.mapped());
  }
}

std::vector<ChoiceId> Scheduler::EndEpoch() {
  // Both steps are suspect: a rank that died in the second may have lost the first one's result.
  std::set<ChoiceId> present;
  for (const SentStep& step : std::exchange(under_way_, {})) {
    for (const Planned& planned : step.chunks) present.insert(planned.choice);
  }
  std::vector<ChoiceId> guilty;
  for (const ChoiceId choice : present) {
    const auto found = entries_.find(choice);
    if (found == entries_.end()) continue;
    Entry& entry = found->second;
    entry.suspicion.CountCrash();
    if (entry.suspicion.suspect()) suspects_.emplace(choice, &entry);
    if (entry.suspicion.guilty()) guilty.push_back(choice);
  }
  for (const ChoiceId choice : guilty) Finish(choice);

  while (!running_.empty()) {
    Entry& entry = *running_.begin()->second;
    BeginRelease(entry);
    Requeue(entry);
  }
  for (const auto& [sequence, blocks] : releasing_) pool_.EndRelease(blocks);
  releasing_.clear();
  unsent_release_ = {};
  pool_.Flush();
  epoch_is_live_ = false;
  return guilty;
}

void Scheduler::BeginEpoch(Epoch epoch) {
  CISTERN_CHECK(running_.empty() && releasing_.empty());
  unsent_release_ = {.epoch = epoch};
  plan_ = {.epoch = epoch};
  epoch_is_live_ = true;
}

int Scheduler::CountRunningRequests() const {
  int count = 0;
  std::optional<RequestId> previous;
  for (const auto& [choice, entry] : running_) {
    if (std::exchange(previous, choice.request) != choice.request) ++count;
  }
  return count;
}

// Null if the chunk's sequence has ended or lost its slot since the step was sent.
Scheduler::Entry* Scheduler::FindRunning(const Planned& planned) const {
  const auto found = running_.find(planned.choice);
  if (found == running_.end()) return nullptr;
  return found->second->sequence.is_admitted_as(planned.sequence) ? found->second : nullptr;
}

void Scheduler::Preempt(Entry& entry) {
  BeginRelease(entry);
  Requeue(entry);
  ++num_preemptions_;
}

void Scheduler::BeginRelease(Entry& entry) {
  Admission admission = entry.sequence.TakeAdmission();
  running_.erase(entry.sequence.key());
  pool_.BeginRelease(admission.blocks);
  releasing_.emplace(admission.id, std::move(admission.blocks));
  unsent_release_.sequences.push_back(admission.id);
  unsent_release_.after_step = std::max(unsent_release_.after_step, admission.last_step);
}

void Scheduler::Requeue(Entry& entry) {
  if (entry.sequence.admitted() || entry.paused || entry.held || AwaitsMask(entry)) {
    waiting_.erase(entry.sequence.key());
  } else {
    waiting_.emplace(entry.sequence.key(), &entry);
  }
}

void Scheduler::LetOthersStart(Entry& first) {
  if (!std::exchange(first.holds_others, false)) return;
  const ChoiceId key = first.sequence.key();
  const ChoiceId end{key.request, key.choice + first.sequence.task().num_choices};
  for (auto other = entries_.upper_bound(key); other != entries_.end() && other->first < end;
       ++other) {
    other->second.held = false;
    Requeue(other->second);
  }
}

}  // namespace cistern
