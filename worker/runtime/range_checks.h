// The checks on a scheduler's messages that need none of the worker's accounting. An error names
// the field.
#pragma once

#include "common/capacity.h"
#include "common/model/memory/worker_records.h"
#include "common/status.h"
#include "common/step.h"

namespace cistern {

absl::Status CheckCapacity(const Capacity& capacity);

absl::Status CheckStepSize(const StepPlan& plan, const Capacity& capacity);

absl::Status CheckStart(const SequenceStart& start, int vocab_size, int max_model_len);

// Checks that the chunk starts where the slot left off, and stays within its tokens and its blocks.
absl::Status CheckChunk(const Chunk& chunk, const Slot& slot, int max_model_len);

// Checks that these are the masks of the plan, and that each fits the vocabulary and allows a
// token.
absl::Status CheckMasks(const StepMasks& masks, const StepPlan& plan, int vocab_size);

}  // namespace cistern
