#include "worker/runtime/sequence_accounting.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "worker/runtime/range_checks.h"

namespace cistern {
namespace {

template <typename T>
std::span<T> CopyTo(T* room, const std::vector<T>& items) {
  return {room, std::ranges::copy(items, room).out};
}

}  // namespace

SequenceAccounting::SequenceAccounting(std::span<std::byte> memory, const AccountingLayout& layout,
                                       const Capacity& capacity, int vocab_size)
    : capacity_(capacity),
      vocab_size_(vocab_size),
      blocks_(memory, layout),
      index_(layout.slot_index.In<SlotIndexEntry>(memory)),
      step_slots_(layout.step_slots.In<Slot*>(memory)) {
  const std::span<Slot> slots = layout.slots.In<Slot>(memory);
  const std::span<BlockId> tables = layout.block_tables.In<BlockId>(memory);
  const std::span<LogitBias> biases = layout.logit_biases.In<LogitBias>(memory);
  const std::span<TokenId> stops = layout.stop_tokens.In<TokenId>(memory);
  for (size_t i = 0; i < slots.size(); ++i) {
    index_[i].slot = std::construct_at(&slots[i]);
    slots[i].block_table = &tables[i * BlocksFor(capacity.max_model_len)];
    slots[i].logit_bias = biases.subspan(i * kMaxLogitBiases, 0);
    slots[i].stop_tokens = stops.subspan(i * kMaxStopTokens, 0);
  }
}

absl::StatusOr<std::span<Slot* const>> SequenceAccounting::BeginStep(const StepPlan& plan) {
  RETURN_IF_ERROR(CheckStepSize(plan, capacity_));
  FindSlots(plan);
  for (size_t i = 0; i < plan.chunks.size(); ++i) {
    const Chunk& chunk = plan.chunks[i];
    if (const absl::Status status = EnterChunk(chunk, plan.step, step_slots_[i]); !status.ok()) {
      return WithContext(status, fmt::format("sequence {}", chunk.sequence.value()));
    }
  }
  return std::span<Slot* const>(step_slots_.first(plan.chunks.size()));
}

void SequenceAccounting::FinishStep(const StepPlan& plan, const StepResult& result) {
  int logprobs_end = 0;
  for (size_t i = 0; i < plan.chunks.size(); ++i) {
    const Chunk& chunk = plan.chunks[i];
    Slot& slot = *step_slots_[i];
    slot.num_computed_tokens = chunk.position + chunk.num_tokens;
    const int num_full_blocks = slot.num_computed_tokens / kBlockSize;
    for (int block = chunk.position / kBlockSize; block < num_full_blocks; ++block) {
      blocks_.MarkFilled(slot.blocks()[block], slot.blocks().first(block));
    }
    logprobs_end += result.chunks[i].num_logprobs;
    if (chunk.sample) {
      const int last_position = logprobs_end - LogprobsPerPosition(slot.num_top_logprobs);
      // The next step may have been sent already, and every rank must feed it the same token.
      slot.pending_token = result.chunks[i].finite ? result.logprobs[last_position].token : 0;
      ++slot.num_known_tokens;
    }
  }
}

void SequenceAccounting::Drop(SequenceId sequence) {
  const Slot* slot = Find(sequence);
  if (slot == nullptr) return;
  for (const BlockId block : slot->blocks()) blocks_.Drop(block);
  const auto entry = LowerBound(sequence);
  std::rotate(entry, entry + 1, index_.begin() + num_sequences_);
  --num_sequences_;
}

void SequenceAccounting::Clear() {
  num_sequences_ = 0;
  blocks_.Clear();
}

const Slot* SequenceAccounting::Find(SequenceId sequence) const {
  const auto entry = LowerBound(sequence);
  const bool found = entry != index_.begin() + num_sequences_ && entry->sequence == sequence;
  return found ? entry->slot : nullptr;
}

std::span<SlotIndexEntry>::iterator SequenceAccounting::LowerBound(SequenceId sequence) const {
  return std::ranges::lower_bound(index_.first(num_sequences_), sequence, {},
                                  &SlotIndexEntry::sequence);
}

// The device is idle until this returns, and the last step has left the CPU's caches cold. So the
// memory that the chunks will touch is prefetched for all of them at once.
void SequenceAccounting::FindSlots(const StepPlan& plan) {
  const auto end = index_.begin() + num_sequences_;
  auto entry = index_.begin();
  for (size_t i = 0; i < plan.chunks.size(); ++i) {
    const SequenceId sequence = plan.chunks[i].sequence;
    const auto is_found = [&] { return entry != end && entry->sequence == sequence; };
    if (!is_found()) entry = LowerBound(sequence);  // Chunks mostly come in the index's order.
    step_slots_[i] = is_found() ? (entry++)->slot : nullptr;
    __builtin_prefetch(step_slots_[i]);
  }
  for (const Slot* slot : step_slots_.first(plan.chunks.size())) {
    if (slot == nullptr) continue;
    __builtin_prefetch(slot->block_table + (slot->num_computed_tokens / kBlockSize));
  }
}

absl::Status SequenceAccounting::EnterChunk(const Chunk& chunk, StepId step, Slot*& found) {
  if (chunk.start) RETURN_IF_ERROR(OpenSlot(chunk.sequence, *chunk.start));
  if (found == nullptr) {
    if (Find(chunk.sequence) == nullptr) return Invalid("is not held, and its chunk has no start");
    found = LowerBound(chunk.sequence)->slot;
  }
  Slot& slot = *found;
  if (slot.last_step == step) return Invalid("has two chunks in one step");
  slot.last_step = step;
  RETURN_IF_ERROR(CheckChunk(chunk, slot, capacity_.max_model_len));
  RETURN_IF_ERROR(AppendBlocks(chunk, slot));
  StoreTokens(chunk, slot);
  return absl::OkStatus();
}

absl::Status SequenceAccounting::OpenSlot(SequenceId sequence, const SequenceStart& start) {
  if (Find(sequence) != nullptr) return Invalid("has started already");
  if (num_sequences_ == std::ssize(index_)) return Invalid("all {} slots are held", index_.size());
  RETURN_IF_ERROR(CheckStart(start, vocab_size_, capacity_.max_model_len));

  const auto entry = LowerBound(sequence);
  const auto first_free = index_.begin() + num_sequences_++;
  std::rotate(entry, first_free, first_free + 1);
  entry->sequence = sequence;

  Slot& slot = *entry->slot;
  slot = {.block_table = slot.block_table,
          .num_known_tokens = static_cast<int>(start.tokens.size()),
          .num_prompt_tokens = start.num_prompt_tokens,
          .rules = start.sampling.rules,
          .choice = start.choice,
          .min_tokens = start.sampling.min_tokens,
          .num_top_logprobs = start.sampling.num_top_logprobs,
          .num_top_prompt_logprobs = start.num_top_prompt_logprobs,
          .logit_bias = CopyTo(slot.logit_bias.data(), start.sampling.logit_bias),
          .stop_tokens = CopyTo(slot.stop_tokens.data(), start.sampling.stop_tokens)};
  return absl::OkStatus();
}

absl::Status SequenceAccounting::AppendBlocks(const Chunk& chunk, Slot& slot) {
  for (const BlockId block : chunk.new_blocks) {
    const int first_position = slot.num_blocks * kBlockSize;
    if (chunk.start && first_position < chunk.position) {
      const auto tokens = std::span(chunk.start->tokens).subspan(first_position, kBlockSize);
      RETURN_IF_ERROR(blocks_.HoldToRead(block, slot.blocks(), tokens));
    } else {
      RETURN_IF_ERROR(blocks_.HoldToWrite(block));
    }
    slot.block_table[slot.num_blocks++] = block;
  }
  return absl::OkStatus();
}

void SequenceAccounting::StoreTokens(const Chunk& chunk, Slot& slot) {
  if (chunk.start) {
    for (int position = chunk.position; position < slot.num_known_tokens; ++position) {
      blocks_.TokenAt(slot.blocks(), position) = chunk.start->tokens[position];
    }
  } else if (slot.pending_token) {
    blocks_.TokenAt(slot.blocks(), chunk.position) = *slot.pending_token;
    slot.pending_token.reset();
  }
}

}  // namespace cistern
