#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "common/capacity.h"
#include "common/status.h"
#include "common/step.h"
#include "scheduler/core/block_pool.h"
#include "scheduler/core/mask_wait.h"
#include "scheduler/core/sequence.h"
#include "scheduler/core/suspicion.h"

namespace cistern {

// A sequence's first admission.
struct Started {
  ChoiceId choice;
  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;
};

// What a step did for one sequence. The views are into the StepResult.
struct StepProgress {
  ChoiceId choice;
  int num_computed_tokens = 0;
  std::span<const TokenLogprob> scored;   // A position for each of the next prompt tokens.
  std::span<const TokenLogprob> sampled;  // One position, or none.
  std::optional<Ending> ending;           // If set, the sequence has been finished.
};

// Decides what each step computes, and keeps account of sequences and blocks. It has no I/O,
// threads or clock: its owner carries the messages, in this loop:
//
//   Plan, send the step, and Apply its result; up to kMaxStepsUnderWay at a time, in order
//   after any call, send what TakeRelease gives, and Acknowledge it when every rank has
//   give SetMask each constrained sequence's next mask, and send what TakeMasks gives
//   if a rank fails, EndEpoch, and BeginEpoch when the ranks are back
//
// Not thread-safe.
class Scheduler {
 public:
  Scheduler(const Capacity& capacity, Epoch epoch, CacheOptions cache);

  // The most that it holds, beyond kBytesPerSequence and the generated tokens of each sequence.
  static int64_t MemoryBytes(const Capacity& capacity);
  static constexpr int64_t kBytesPerSequence = 400;

  // Each task must fit the capacity, and must outlive the request's sequences.
  void Add(RequestId request, std::span<const Task> tasks);

  // The one way out for a sequence, at any time. Does nothing if it is gone already.
  void Finish(ChoiceId choice);

  // A paused sequence is not computed, and is the first to be preempted.
  void SetPaused(ChoiceId choice, bool paused);

  // Reserves exactly this many generated tokens, so that the caller knows their size in memory.
  // Does nothing if the sequence is gone.
  void ReserveTokens(ChoiceId choice, int num_tokens);

  // The next step, valid until the next call, or null if none can be sent yet. If another step is
  // under way, this one continues sequences which that step may end. Such work is then thrown away.
  const StepPlan* Plan();

  // The sequences that the last Plan started.
  const std::vector<Started>& started() const { return started_; }

  // Applies the result of the oldest step under way. If the result does not match that step, this
  // fails and changes nothing.
  absl::StatusOr<std::vector<StepProgress>> Apply(const StepResult& result);

  // What a constrained sequence has generated, if it lacks the mask for its next token. Call
  // SetMask only for such a sequence.
  std::optional<std::span<const TokenId>> TokensToMask(ChoiceId choice) const;
  void SetMask(ChoiceId choice, TokenMask mask, bool was_slow);

  // Whether the oldest step under way cannot end until it is sent its masks.
  bool owes_masks() const { return !under_way_.empty() && under_way_.front().owes_masks; }
  StepId oldest_step() const { return under_way_.front().id; }

  // Those masks, once none is missing.
  std::optional<StepMasks> TakeMasks();

  // Lets that step go on without the sequences whose masks are missing, and returns their number.
  // Each is computed again when its mask has come.
  int DropLateChunks();

  // The sequences that were finished or preempted since the last call.
  std::optional<Release> TakeRelease();

  // A repeat is harmless.
  void Acknowledge(const Release& release);

  // The workers have lost everything. Settles every release, drops the steps under way and the
  // prefix cache, and queues each sequence to be computed again. Returns the sequences that have
  // been found to crash the workers, which it has finished. Nothing is planned until BeginEpoch.
  std::vector<ChoiceId> EndEpoch();
  void BeginEpoch(Epoch epoch);

  // Returns how many cached blocks were freed.
  int FlushCache() { return pool_.Flush(); }

  // No sequence, step or release is outstanding, so no worker holds anything.
  bool drained() const { return entries_.empty() && releasing_.empty() && under_way_.empty(); }

  const BlockCounts& blocks() const { return pool_.counts(); }
  int CountRunningRequests() const;
  Epoch epoch() const { return plan_.epoch; }
  uint64_t num_steps() const { return num_steps_; }
  uint64_t num_preemptions() const { return num_preemptions_; }

 private:
  struct Entry {
    Sequence sequence;
    bool paused = false;
    bool started = false;
    // A prompt's other choices are held back until the first has computed it, and then hit its
    // blocks.
    bool held = false;
    bool holds_others = false;
    Suspicion suspicion;
    MaskWait mask_wait;
  };
  using Queue = std::map<ChoiceId, Entry*>;  // Oldest first.

  // Where a chunk came from, and the shape of its result.
  struct Planned {
    ChoiceId choice;
    SequenceId sequence;
    ChunkSpan span;
    bool masked = false;
    int num_scored_logprobs = 0;
    int num_sampled_logprobs = 0;
  };
  struct SentStep {
    StepId id;
    std::vector<Planned> chunks;
    bool owes_masks = false;
  };

  Entry* ChooseTrial() const;
  bool IsPaused(const Entry& entry) const;
  Entry* NextToAdmit() const;
  bool GrowRunning();
  int PlanRunning(int token_budget);
  void PlanWaiting(int token_budget);
  bool IsBeingFilledFor(const Sequence& sequence, int block_index) const;
  bool TryAdmit(Entry& entry, const std::vector<CachedBlock>& hits);
  void AddChunk(Entry& entry, int num_tokens);

  static bool AwaitsMask(const Entry& entry);
  bool IsLate(const Planned& planned) const;

  Entry* FindRunning(const Planned& planned) const;
  Entry* YoungestPaused() const;
  void Preempt(Entry& entry);
  void BeginRelease(Entry& entry);
  void Requeue(Entry& entry);
  void LetOthersStart(Entry& first);
  absl::Status CheckShape(const StepResult& result) const;

  Capacity capacity_;
  bool share_across_prompts_;
  BlockPool pool_;

  std::map<ChoiceId, Entry> entries_;
  Queue running_;  // Admitted, paused or not.
  Queue waiting_;  // Not admitted, paused, held or waiting for a mask.
  Queue suspects_;
  Entry* on_trial_ = nullptr;  // While planning: the suspect for which all others are paused.

  std::map<SequenceId, std::vector<BlockId>> releasing_;
  Release unsent_release_;

  bool epoch_is_live_ = true;
  StepPlan plan_;
  std::vector<Planned> planned_;    // While planning: parallel to the plan's chunks.
  std::deque<SentStep> under_way_;  // Oldest first.
  std::vector<Started> started_;
  SequenceId last_sequence_id_;
  uint64_t num_steps_ = 0;
  uint64_t num_preemptions_ = 0;
};

}  // namespace cistern
