#include "tests/simulation/simulation.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "scheduler/core/scheduler.h"
#include "tests/simulation/clients.h"
#include "tests/simulation/fake_worker.h"
#include "tests/simulation/violation.h"

namespace cistern::simulation {
namespace {

// A phase of a run that takes more events than this is stuck.
constexpr int kMaxEvents = 1000000;

// A sequence that meets five crashes and gets nowhere between them is taken to be their cause, so
// those with no cause leave room for any sequence to be computed again, and cleared.
constexpr int kMinStepsBetweenChanceCrashes = 200;

Capacity RandomCapacity(Dice& dice) {
  const int num_blocks = dice.Between(2, 24);
  return {.num_blocks = num_blocks,
          .max_model_len = std::min(num_blocks, 8) * kBlockSize - dice.Between(0, 1),
          .max_num_seqs = dice.Between(1, 8),
          .max_num_batched_tokens = dice.OneIn(4) ? dice.Between(1, 8) : dice.Between(9, 100)};
}

CacheOptions RandomCacheOptions(Dice& dice) {
  CacheOptions options{.keep_idle_blocks = !dice.OneIn(4)};
  if (dice.OneIn(2)) options.hash = [](const BlockKey& key) { return HashBlockKey(key) % 16; };
  return options;
}

class World {
 public:
  World(uint64_t seed, PlantedBug bug)
      : bug_(bug),
        dice_(seed),
        capacity_(RandomCapacity(dice_)),
        scheduler_(capacity_, epoch_, RandomCacheOptions(dice_)),
        clients_(scheduler_, capacity_, dice_),
        ranks_(dice_.Between(1, 3), FakeWorker(capacity_, epoch_)),
        results_(ranks_.size()),
        release_delay_(dice_.OneIn(2) ? 1 : dice_.Between(2, 12)),
        mask_delay_(dice_.Between(1, 4)) {}

  void Run(int num_steps, Outcome& outcome) {
    outcome_ = &outcome;
    for (int i = 0; outcome.num_steps < num_steps; ++i) {
      Require(i < kMaxEvents, "the steps have stopped");
      ClientEvent();
      NetworkEvent();
    }
    clients_.ResumeAll();
    Advance();
    for (int i = 0; IsBusy(); ++i) {
      Require(i < kMaxEvents, "the last requests never finish");
      NetworkEvent();
    }
    Require(std::ranges::all_of(ranks_, &FakeWorker::holds_nothing), "a worker is never released");
    Require(clients_.num_live() == 0 && scheduler_.drained(), "the scheduler does not drain");
    outcome.num_completed = clients_.num_completed();
    outcome.num_preemptions = static_cast<int64_t>(scheduler_.num_preemptions());
  }

 private:
  struct ReleaseInFlight {
    Release release;
    size_t num_ranks_done = 0;
  };

  // The simulation's own record of a sequence's blocks, made from the messages alone.
  struct Holding {
    std::vector<BlockId> blocks;
    bool releasing = false;
  };

  bool IsBusy() const {
    return down_ || !steps_.empty() || !releases_.empty() || clients_.AnyLacksMask();
  }

  void ClientEvent() {
    if (dice_.OneIn(6) && clients_.num_live() < 3 * capacity_.max_num_seqs) clients_.SendRequest();
    if (dice_.OneIn(150)) clients_.CancelSome();
    if (dice_.OneIn(25)) clients_.TogglePause();
    if (dice_.OneIn(100)) clients_.ResumeAll();
    if (dice_.OneIn(2000)) scheduler_.FlushCache();
    Advance();
  }

  void NetworkEvent() {
    if (!releases_.empty() && dice_.OneIn(release_delay_)) DeliverRelease();
    if (!steps_.empty() && dice_.OneIn(2)) DeliverStep();
    clients_.GiveMasks(mask_delay_);
    if (scheduler_.owes_masks() && dice_.OneIn(8)) GoOnWithoutMasks();
    if (down_ && dice_.OneIn(4)) Restart();
    if (!down_ && outcome_->num_steps >= next_chance_crash_ && dice_.OneIn(200)) CrashByChance();
    Advance();
  }

  void GoOnWithoutMasks() {
    if (bug_ == PlantedBug::kLateMaskIsGuessed) {
      masks_.emplace(std::ranges::count_if(steps_.front().chunks, &Chunk::masked));
    } else {
      outcome_->num_late_masks += scheduler_.DropLateChunks();
    }
  }

  void CrashByChance() {
    next_chance_crash_ = outcome_->num_steps + kMinStepsBetweenChanceCrashes;
    if (bug_ == PlantedBug::kRestartGoesUnnoticed) {
      ranks_.back() = FakeWorker(capacity_, epoch_);
    } else {
      Crash();
    }
  }

  // The releases that are on their way stay so, and reach the next epoch's ranks.
  void Crash() {
    for (const ChoiceId guilty : scheduler_.EndEpoch()) {
      clients_.Convict(guilty);
      ++outcome_->num_convictions;
    }
    if (bug_ == PlantedBug::kOldResultIsApplied && !results_[0].empty())
      old_result_ = results_[0].front();
    steps_.clear();
    masks_.reset();
    std::ranges::fill(results_, std::deque<StepResult>());
    holdings_.clear();
    Require(scheduler_.blocks().free == capacity_.num_blocks, "a block outlives its epoch");
    down_ = true;
    ++outcome_->num_crashes;
  }

  // An attempt that fails uses up an epoch.
  void Restart() {
    ++epoch_;
    if (dice_.OneIn(4)) return;
    std::ranges::fill(ranks_, FakeWorker(capacity_, epoch_));
    scheduler_.BeginEpoch(epoch_);
    down_ = false;
  }

  // A rank at a time, so that releases arrive before, between and after them. A rank can run the
  // second step, and crash in it, before the scheduler has the first one's result.
  void DeliverStep() {
    const bool has_result = std::ranges::none_of(results_, &std::deque<StepResult>::empty);
    size_t rank = dice_.Between(0, static_cast<int>(ranks_.size()) - 1);
    if (has_result && (results_[rank].size() == steps_.size() || !dice_.OneIn(3))) {
      ApplyResult();
      return;
    }
    while (results_[rank].size() == steps_.size()) rank = (rank + 1) % ranks_.size();
    const StepPlan& step = steps_[results_[rank].size()];
    std::span<const TokenMask> masks;
    if (std::ranges::any_of(step.chunks, &Chunk::masked)) {
      if (&step != &steps_.front() || !masks_) return;
      masks = *masks_;
    }
    const std::optional<StepResult> result = ranks_[rank].Run(step, masks);
    result ? results_[rank].push_back(*result) : Crash();
  }

  void ApplyResult() {
    if (old_result_) results_[0].front() = *std::exchange(old_result_, std::nullopt);
    const auto all_progress = scheduler_.Apply(results_[0].front());
    Require(all_progress.ok(), "a result does not answer its plan");
    for (const StepProgress& progress : *all_progress) clients_.Check(progress);
    outcome_->num_discarded_chunks += std::ssize(steps_.front().chunks) - std::ssize(*all_progress);
    steps_.pop_front();
    masks_.reset();
    for (std::deque<StepResult>& results : results_) results.pop_front();
    ++outcome_->num_steps;
  }

  void DeliverRelease() {
    const auto picked =
        std::next(releases_.begin(), dice_.Between(0, static_cast<int>(releases_.size()) - 1));
    // The call may be lost, or its answer. Either way it times out and goes to every rank again.
    const bool lost = dice_.OneIn(20);
    const bool arrives = !lost || dice_.OneIn(2);
    if (arrives && !ranks_[picked->num_ranks_done].TryRelease(picked->release)) return;
    if (lost) {
      ++outcome_->num_lost_messages;
      picked->num_ranks_done = 0;
      if (bug_ == PlantedBug::kLostReleaseIsNotRepeated) releases_.erase(picked);
      return;
    }
    if (bug_ == PlantedBug::kAcknowledgeOnFirstRank) Acknowledge(picked->release);
    if (++picked->num_ranks_done < ranks_.size()) return;

    Acknowledge(picked->release);
    if (dice_.OneIn(4)) {
      picked->num_ranks_done = 0;
      ++outcome_->num_repeated_releases;
    } else {
      releases_.erase(picked);
    }
  }

  void Acknowledge(const Release& release) {
    scheduler_.Acknowledge(release);
    for (const SequenceId sequence : release.sequences) holdings_.erase(sequence);
  }

  // What the engine does after each event.
  void Advance() {
    bool has_sent = false;
    for (; const StepPlan* plan = scheduler_.Plan(); has_sent = true) SendStep(*plan);
    if (const std::optional<StepMasks> masks = scheduler_.TakeMasks()) SendMasks(*masks);
    if (bug_ == PlantedBug::kReleaseWithNextStep && !has_sent) return;
    if (std::optional<Release> release = scheduler_.TakeRelease()) SendRelease(*release);
    CheckAccounting();
    Require(IsBusy() || !clients_.AnyCanRun(), "nothing runs, though it could");
  }

  void SendStep(const StepPlan& plan) {
    Require(steps_.size() < 2, "three steps are under way");
    Require(!down_, "a step is sent between epochs");
    if (!steps_.empty()) ++outcome_->num_steps_sent_ahead;
    steps_.push_back(plan);
    for (const Chunk& chunk : plan.chunks) {
      std::vector<BlockId>& blocks = holdings_[chunk.sequence].blocks;
      blocks.insert(blocks.end(), chunk.new_blocks.begin(), chunk.new_blocks.end());
    }
    for (const Started& started : scheduler_.started()) {
      outcome_->num_cached_tokens += started.num_cached_tokens;
    }
  }

  void SendMasks(const StepMasks& masks) {
    Require(masks.epoch == epoch_ && masks.step == steps_.front().step, "masks are out of turn");
    masks_ = masks.masks;
    outcome_->num_masks += std::ssize(masks.masks);
  }

  void SendRelease(Release release) {
    for (const SequenceId sequence : release.sequences) holdings_.at(sequence).releasing = true;
    if (bug_ == PlantedBug::kReuseBeforeAcknowledgement) Acknowledge(release);
    if (bug_ == PlantedBug::kReleaseIgnoresItsStep) release.after_step = StepId();
    if (bug_ == PlantedBug::kReleaseIgnoresTheStepAhead && !steps_.empty()) {
      release.after_step = std::min(release.after_step, steps_.front().step);
    }
    releases_.push_back({std::move(release)});
  }

  void CheckAccounting() const {
    uint32_t in_use = 0;  // A bit for each block.
    uint32_t held = 0;
    for (const auto& [sequence, holding] : holdings_) {
      for (const BlockId block : holding.blocks) {
        held |= 1U << block.value();
        if (!holding.releasing) in_use |= 1U << block.value();
      }
    }
    const BlockCounts& counts = scheduler_.blocks();
    Require(counts.total() == capacity_.num_blocks, "the block states do not add up");
    // A sequence can have one block that no step has had the tokens to carry yet.
    const int num_unsent = counts.in_use + counts.releasing - std::popcount(held);
    Require(
        counts.in_use >= std::popcount(in_use) && counts.releasing >= std::popcount(held ^ in_use),
        "a block that a worker holds is counted as available");
    Require(std::cmp_less_equal(num_unsent, holdings_.size()), "a block has leaked");
  }

  PlantedBug bug_;
  Dice dice_;
  Capacity capacity_;
  Epoch epoch_{1};
  Scheduler scheduler_;
  Clients clients_;
  std::vector<FakeWorker> ranks_;
  std::vector<std::deque<StepResult>> results_;  // By rank, for the first of `steps_`.
  int release_delay_;
  int mask_delay_;

  bool down_ = false;
  int64_t next_chance_crash_ = 0;
  std::optional<StepResult> old_result_;

  std::deque<StepPlan> steps_;                   // Under way, from the oldest.
  std::optional<std::vector<TokenMask>> masks_;  // Of the oldest, once they are sent.
  std::list<ReleaseInFlight> releases_;
  std::map<SequenceId, Holding> holdings_;
  Outcome* outcome_ = nullptr;
};

}  // namespace

Outcome Simulate(uint64_t seed, int num_steps, PlantedBug bug) {
  Outcome outcome;
  try {
    World(seed, bug).Run(num_steps, outcome);
  } catch (const Violation& violation) {
    outcome.violation = violation.what();
  }
  return outcome;
}

}  // namespace cistern::simulation
