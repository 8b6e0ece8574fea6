#include "worker/runtime/step_runner.h"

#include <optional>
#include <utility>

#include "kernels/row_masks.h"
#include "worker/runtime/range_checks.h"

namespace cistern {
namespace {

SampleRow NextDraw(const Slot& slot) {
  const bool may_stop = slot.num_known_tokens - slot.num_prompt_tokens >= slot.min_tokens;
  return {.rules = slot.rules,
          .logit_bias = slot.logit_bias,
          .banned_tokens = may_stop ? std::span<TokenId>() : slot.stop_tokens,
          .choice = slot.choice,
          .num_top = slot.num_top_logprobs,
          .block_table = slot.block_table,
          .num_prompt_tokens = slot.num_prompt_tokens,
          .position = slot.num_known_tokens};
}

absl::StatusOr<StepMasks> TakeMasks(MaskInbox& inbox, const StepPlan& plan, int vocab_size) {
  ASSIGN_OR_RETURN(StepMasks masks, inbox.Take());
  RETURN_IF_ERROR(CheckMasks(masks, plan, vocab_size));
  return masks;
}

}  // namespace

StepRunner::StepRunner(std::span<std::byte> memory, const AccountingLayout& layout,
                       const Capacity& capacity, Decoder decoder)
    : decoder_(std::move(decoder)),
      batch_(layout.batch.In<BatchSequence>(memory)),
      tokens_(layout.step_tokens.In<TokenId>(memory)),
      scored_rows_(layout.scored_rows.In<int>(memory)),
      score_requests_(layout.score_requests.In<ScoreRow>(memory)),
      sampled_rows_(layout.sampled_rows.In<int>(memory)),
      sample_requests_(layout.sample_requests.In<SampleRow>(memory)),
      masked_requests_(layout.masked_requests.In<int>(memory)),
      row_logprobs_(layout.row_logprobs.In<RowLogprobs>(memory)) {
  // Unlike reserving, resizing makes the pages resident.
  result_.chunks.resize(capacity.max_num_seqs);
  result_.logprobs.resize(MaxLogprobsPerStep(capacity));
}

absl::StatusOr<const StepResult*> StepRunner::Run(const StepPlan& plan,
                                                  std::span<Slot* const> slots,
                                                  const BlockAccounting& blocks, MaskInbox& inbox) {
  ClearStaged();
  for (size_t i = 0; i < slots.size(); ++i) Stage(plan.chunks[i], *slots[i], blocks);

  const std::span<RowLogprobs> scored = row_logprobs_.first(scored_rows_.size());
  const std::span<RowLogprobs> sampled = row_logprobs_.subspan(scored.size(), sampled_rows_.size());
  if (!slots.empty()) {
    const StepViews step = {.batch = batch_.items(),
                            .tokens = tokens_.items(),
                            .scored_rows = scored_rows_.items(),
                            .score_requests = score_requests_.items(),
                            .scored = scored,
                            .sampled_rows = sampled_rows_.items(),
                            .sample_requests = sample_requests_.items(),
                            .sampled = sampled};
    RETURN_IF_ERROR(masked_requests_.size() == 0 ? decoder_.Run(step)
                                                 : RunWithMasks(step, plan, inbox));
  }
  Collect(plan, slots, scored, sampled);
  return &result_;
}

absl::Status StepRunner::RunWithMasks(StepViews step, const StepPlan& plan, MaskInbox& inbox) {
  std::optional<absl::StatusOr<StepMasks>> taken;
  const auto take = [&]() -> const absl::StatusOr<StepMasks>& {
    if (!taken) taken = TakeMasks(inbox, plan, decoder_.vocab_size());
    return *taken;
  };
  const auto await = [&] { return take().ok() ? take()->masks : std::span<const TokenMask>(); };
  const RowMasks masks = {.requests = masked_requests_.items(), .await = await};
  step.masks = &masks;
  RETURN_IF_ERROR(decoder_.Run(step));
  return take().status();
}

void StepRunner::ClearStaged() {
  batch_.Clear();
  tokens_.Clear();
  scored_rows_.Clear();
  score_requests_.Clear();
  sampled_rows_.Clear();
  sample_requests_.Clear();
  masked_requests_.Clear();
}

void StepRunner::Stage(const Chunk& chunk, const Slot& slot, const BlockAccounting& blocks) {
  const int first_row = tokens_.size();
  batch_.Add({.first_row = first_row,
              .num_rows = chunk.num_tokens,
              .position = chunk.position,
              .block_table = slot.block_table});
  for (int i = 0; i < chunk.num_tokens; ++i) {
    tokens_.Add(blocks.TokenAt(slot.blocks(), chunk.position + i));
  }
  for (int i = 0; i < chunk.num_scored; ++i) {
    const int position = chunk.score_position + i;
    scored_rows_.Add(first_row + (position - 1 - chunk.position));
    score_requests_.Add({.target = blocks.TokenAt(slot.blocks(), position),
                         .num_top = slot.num_top_prompt_logprobs});
  }
  if (chunk.sample) {
    if (chunk.masked) masked_requests_.Add(sample_requests_.size());
    sampled_rows_.Add(tokens_.size() - 1);
    sample_requests_.Add(NextDraw(slot));
  }
}

void StepRunner::Collect(const StepPlan& plan, std::span<Slot* const> slots,
                         std::span<const RowLogprobs> scored,
                         std::span<const RowLogprobs> sampled) {
  result_.step = plan.step;
  result_.chunks.clear();
  result_.logprobs.clear();
  auto next_scored = scored.begin();
  auto next_sampled = sampled.begin();
  for (size_t i = 0; i < slots.size(); ++i) {
    result_.chunks.emplace_back();
    for (int row = 0; row < plan.chunks[i].num_scored; ++row) {
      Append(*next_scored++, slots[i]->num_top_prompt_logprobs);
    }
    if (plan.chunks[i].sample) Append(*next_sampled++, slots[i]->num_top_logprobs);
  }
}

void StepRunner::Append(const RowLogprobs& row, int num_top) {
  ChunkResult& chunk = result_.chunks.back();
  chunk.finite = chunk.finite && row.finite;
  chunk.num_logprobs += LogprobsPerPosition(num_top);
  result_.logprobs.push_back(row.chosen);
  result_.logprobs.insert(result_.logprobs.end(), std::begin(row.top),
                          std::begin(row.top) + num_top);
}

}  // namespace cistern
