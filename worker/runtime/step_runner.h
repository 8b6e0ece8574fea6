#pragma once

#include <span>

#include "common/capacity.h"
#include "common/model/memory/accounting_layout.h"
#include "common/model/memory/worker_records.h"
#include "common/step.h"
#include "kernels/backend.h"
#include "worker/model/decoder.h"
#include "worker/runtime/block_accounting.h"
#include "worker/runtime/mask_inbox.h"

namespace cistern {

// Turns a checked step into the decoder's inputs, and its outputs into a result, without
// allocating. Not thread-safe.
class StepRunner {
 public:
  StepRunner(std::span<std::byte> memory, const AccountingLayout& layout, const Capacity& capacity,
             Decoder decoder);

  absl::Status WarmUp() { return decoder_.WarmUp(); }

  // `slots` is what SequenceAccounting::BeginStep returned. The result lasts until the next call.
  // A step with a masked chunk takes its masks from `inbox`, just before it samples. It fails only
  // if the device or another rank does, or if the masks are wrong or never come.
  absl::StatusOr<const StepResult*> Run(const StepPlan& plan, std::span<Slot* const> slots,
                                        const BlockAccounting& blocks, MaskInbox& inbox);

 private:
  // A list that is refilled for each step, in a buffer that was planned for the largest step.
  template <typename T>
  class Staged {
   public:
    explicit Staged(std::span<T> room) : room_(room) {}
    void Clear() { size_ = 0; }
    void Add(const T& item) { room_[size_++] = item; }
    int size() const { return size_; }
    std::span<const T> items() const { return room_.first(size_); }

   private:
    std::span<T> room_;
    int size_ = 0;
  };

  void ClearStaged();
  void Stage(const Chunk& chunk, const Slot& slot, const BlockAccounting& blocks);
  absl::Status RunWithMasks(StepViews step, const StepPlan& plan, MaskInbox& inbox);
  void Collect(const StepPlan& plan, std::span<Slot* const> slots,
               std::span<const RowLogprobs> scored, std::span<const RowLogprobs> sampled);
  void Append(const RowLogprobs& row, int num_top);

  Decoder decoder_;
  Staged<BatchSequence> batch_;
  Staged<TokenId> tokens_;
  Staged<int> scored_rows_;
  Staged<ScoreRow> score_requests_;
  Staged<int> sampled_rows_;
  Staged<SampleRow> sample_requests_;
  Staged<int> masked_requests_;
  std::span<RowLogprobs> row_logprobs_;
  StepResult result_;
};

}  // namespace cistern
