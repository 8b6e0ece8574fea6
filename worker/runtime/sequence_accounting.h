#pragma once

#include <span>

#include "common/capacity.h"
#include "common/model/memory/accounting_layout.h"
#include "common/model/memory/worker_records.h"
#include "common/status.h"
#include "common/step.h"
#include "worker/runtime/block_accounting.h"

namespace cistern {

// The sequences that a worker holds, and the blocks that they hold. Everything in a step is checked
// here, so that the back end can trust every index. It lives in `memory`, and allocates only for an
// error's message. Not thread-safe.
class SequenceAccounting {
 public:
  SequenceAccounting(std::span<std::byte> memory, const AccountingLayout& layout,
                     const Capacity& capacity, int vocab_size);

  // Records a step's new sequences, blocks and tokens, and returns the slot of each chunk. After an
  // error some chunks may have been recorded, so the caller must call Clear.
  absl::StatusOr<std::span<Slot* const>> BeginStep(const StepPlan& plan);

  // Records what that step computed and sampled.
  void FinishStep(const StepPlan& plan, const StepResult& result);

  // Does nothing if the sequence is not held. It must not be in a step that has yet to finish.
  void Drop(SequenceId sequence);

  // Drops every sequence and forgets every block's contents.
  void Clear();

  // Null if the sequence is not held.
  const Slot* Find(SequenceId sequence) const;

  const BlockAccounting& blocks() const { return blocks_; }
  int num_sequences() const { return num_sequences_; }

 private:
  // The sequence's entry, or where it would go.
  std::span<SlotIndexEntry>::iterator LowerBound(SequenceId sequence) const;
  void FindSlots(const StepPlan& plan);  // Sets `step_slots_`, to null for a sequence not yet held.
  absl::Status EnterChunk(const Chunk& chunk, StepId step, Slot*& found);
  absl::Status OpenSlot(SequenceId sequence, const SequenceStart& start);
  absl::Status AppendBlocks(const Chunk& chunk, Slot& slot);
  void StoreTokens(const Chunk& chunk, Slot& slot);

  Capacity capacity_;
  int vocab_size_;
  BlockAccounting blocks_;

  // The first `num_sequences_` are sorted by id. The rest point to the free slots.
  std::span<SlotIndexEntry> index_;
  int num_sequences_ = 0;
  std::span<Slot*> step_slots_;
};

}  // namespace cistern
