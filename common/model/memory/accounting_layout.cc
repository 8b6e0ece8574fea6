#include "common/model/memory/accounting_layout.h"

#include "common/model/memory/cpu_needs.h"
#include "common/model/memory/worker_records.h"
#include "common/step.h"
#include "common/step_rows.h"

namespace cistern {

AccountingLayout LayOutAccounting(const Capacity& capacity) {
  AccountingLayout layout;
  RegionCursor cursor;
  const int64_t slots = capacity.num_slots();
  layout.slots = cursor.Take(slots, sizeof(Slot));
  layout.slot_index = cursor.Take(slots, sizeof(SlotIndexEntry));
  layout.block_tables = cursor.Take(slots * BlocksFor(capacity.max_model_len), sizeof(BlockId));
  layout.logit_biases = cursor.Take(slots * kMaxLogitBiases, sizeof(LogitBias));
  layout.stop_tokens = cursor.Take(slots * kMaxStopTokens, sizeof(TokenId));

  layout.block_records = cursor.Take(capacity.num_blocks, sizeof(BlockRecord));
  layout.block_tokens = cursor.Take(capacity.num_blocks, kBlockSize * sizeof(TokenId));

  const int sequences = capacity.max_num_seqs;
  layout.step_slots = cursor.Take(sequences, sizeof(void*));
  layout.batch = cursor.Take(sequences, sizeof(BatchSequence));
  layout.sampled_rows = cursor.Take(sequences, sizeof(int));
  layout.sample_requests = cursor.Take(sequences, sizeof(SampleRow));
  layout.masked_requests = cursor.Take(capacity.takes_masks ? sequences : 0, sizeof(int));

  const int tokens = capacity.max_num_batched_tokens;
  layout.step_tokens = cursor.Take(tokens, sizeof(TokenId));
  layout.scored_rows = cursor.Take(tokens, sizeof(int));
  layout.score_requests = cursor.Take(tokens, sizeof(ScoreRow));
  layout.row_logprobs = cursor.Take(tokens, sizeof(RowLogprobs));

  layout.size_bytes = RoundUp(cursor.offset(), kHostPageBytes);
  return layout;
}

// A row is scored or sampled, never both.
int64_t MaxLogprobsPerStep(const Capacity& capacity) {
  return int64_t{capacity.max_num_batched_tokens} * LogprobsPerPosition(kMaxTopLogprobs);
}

// One step's masks are under way at a time. A scheduler holds their message, a copy while it waits
// behind another write, and bytes on the wire. A worker holds the message, whose lists may have
// doubled as they were parsed, with first the bytes and then the TokenMasks.
int64_t MaskMessageBytes(const Capacity& capacity, int vocab_size) {
  constexpr int64_t kNumCopies = 3;
  constexpr int64_t kOverheadBytes = 128;
  if (!capacity.takes_masks) return 0;
  const int64_t mask_bytes = MaskWordsFor(vocab_size) * int64_t{sizeof(uint32_t)};
  return kNumCopies * capacity.max_num_seqs * (mask_bytes + kOverheadBytes);
}

}  // namespace cistern
