#pragma once

#include <cstdint>

#include "common/capacity.h"
#include "common/model/region.h"

namespace cistern {

// Where each array of a worker's accounting lies in one buffer. The buffer is on the host, and is
// the same for every device and model.
struct AccountingLayout {
  // An entry for each slot.
  Region slots;
  Region slot_index;
  Region block_tables;
  Region logit_biases;
  Region stop_tokens;

  // An entry for each block.
  Region block_records;
  Region block_tokens;

  // An entry for each sequence of a step.
  Region step_slots;
  Region batch;
  Region sampled_rows;
  Region sample_requests;
  Region masked_requests;  // Empty unless the capacity takes masks.

  // An entry for each token of a step.
  Region step_tokens;
  Region scored_rows;
  Region score_requests;
  Region row_logprobs;

  int64_t size_bytes = 0;  // Whole pages.
};

AccountingLayout LayOutAccounting(const Capacity& capacity);

// The most logprobs that a StepResult can hold. A worker reserves that many, and the result is all
// that it reserves outside its arena and its accounting.
int64_t MaxLogprobsPerStep(const Capacity& capacity);

// The memory for masks at one end of the connection to one worker. Zero unless the capacity takes
// masks. It leaves out the scheduler's own TokenMasks, which the message is made from.
int64_t MaskMessageBytes(const Capacity& capacity, int vocab_size);

}  // namespace cistern
