#include "tests/simulation/fake_worker.h"

#include <algorithm>
#include <span>
#include <utility>

#include "tests/simulation/violation.h"

namespace cistern::simulation {

FakeWorker::FakeWorker(const Capacity& capacity, Epoch epoch)
    : capacity_(capacity),
      epoch_(epoch),
      kv_(static_cast<size_t>(capacity.num_blocks) * kBlockSize),
      num_holders_(capacity.num_blocks) {}

std::optional<StepResult> FakeWorker::Run(const StepPlan& plan, std::span<const TokenMask> masks) {
  Require(plan.epoch == epoch_, "a step is from another epoch");
  Require(plan.step == ++last_step_, "a step is out of order");
  Require(std::cmp_less_equal(plan.chunks.size(), capacity_.max_num_seqs), "too many sequences");
  int num_tokens = 0;
  for (const Chunk& chunk : plan.chunks) num_tokens += chunk.num_tokens;
  Require(num_tokens <= capacity_.max_num_batched_tokens, "too many tokens");
  Require(std::ssize(masks) == std::ranges::count_if(plan.chunks, &Chunk::masked),
          "the masks do not fit their step");
  auto next_mask = masks.rbegin();

  // The last chunk runs first, so that nothing can rely on a block that its own step fills.
  std::vector<Slot*> slots;
  slots.reserve(plan.chunks.size());
  for (const Chunk& chunk : plan.chunks) slots.push_back(&SlotFor(chunk));
  StepResult result{.step = plan.step, .chunks = std::vector<ChunkResult>(plan.chunks.size())};
  for (size_t i = plan.chunks.size(); i-- > 0;) {
    std::vector<TokenLogprob> logprobs;
    const TokenMask mask = plan.chunks[i].masked ? *next_mask++ : nullptr;
    result.chunks[i] = Compute(plan.chunks[i], *slots[i], mask, logprobs);
    result.logprobs.insert(result.logprobs.begin(), logprobs.begin(), logprobs.end());
    const std::span computed = std::span(slots[i]->start.tokens)
                                   .subspan(plan.chunks[i].position, plan.chunks[i].num_tokens);
    if (std::ranges::count(computed, kPoisonToken) > 0) return std::nullopt;
  }
  return result;
}

FakeWorker::Slot& FakeWorker::SlotFor(const Chunk& chunk) {
  if (chunk.start) {
    Require(std::exchange(last_started_, chunk.sequence) < chunk.sequence, "an id is reused");
    Require(chunk.position % kBlockSize == 0, "part of a block is shared");
    Require(std::cmp_equal(chunk.new_blocks.size(), BlocksFor(std::ssize(chunk.start->tokens))),
            "a sequence starts without room for its tokens");
    slots_[chunk.sequence] = {.start = *chunk.start, .num_computed_tokens = chunk.position};
    Require(std::cmp_less_equal(slots_.size(), capacity_.num_slots()), "the slots have run out");
  }
  Require(slots_.contains(chunk.sequence), "a step names a sequence that was released");
  Slot& slot = slots_.at(chunk.sequence);
  for (const BlockId block : chunk.new_blocks) {
    ++num_holders_.at(block.value());
    slot.blocks.push_back(block);
  }
  return slot;
}

ChunkResult FakeWorker::Compute(const Chunk& chunk, Slot& slot, const TokenMask& mask,
                                std::vector<TokenLogprob>& logprobs) {
  std::vector<TokenId>& tokens = slot.start.tokens;
  const uint64_t seed = slot.start.sampling.rules.seed;
  const int end = chunk.position + chunk.num_tokens;
  Require(chunk.position == slot.num_computed_tokens && chunk.num_tokens > 0,
          "a chunk is misplaced");
  Require(std::cmp_less_equal(end, tokens.size()), "a chunk passes the known tokens");
  Require(std::cmp_less_equal(BlocksFor(end), slot.blocks.size()), "a chunk passes its blocks");
  Require(!chunk.sample || std::cmp_equal(end, tokens.size()), "a known token is sampled");
  slot.num_computed_tokens = end;

  ChunkResult result;
  const auto report = [&](Fingerprint prefix, TokenLogprob entry, int num_top) {
    result.finite = result.finite && prefix % kNotFinitePeriod != 0;
    logprobs.insert(logprobs.end(), LogprobsPerPosition(num_top), entry);
  };
  Fingerprint prefix = EmptyPrefix(seed);
  for (int position = 0; position < end; ++position) {
    prefix = Mix(prefix, tokens[position]);
    const int block = slot.blocks[position / kBlockSize].value();
    Fingerprint& stored = kv_[block * kBlockSize + position % kBlockSize];
    if (position < chunk.position) {
      Require(stored == prefix, "a slot holds another prefix");
      continue;
    }
    Require(num_holders_[block] == 1, "a write goes to a block that another sequence holds");
    stored = prefix;
    if (const int next = position + 1;
        next >= chunk.score_position && next < chunk.score_position + chunk.num_scored) {
      report(prefix, Score(prefix, tokens.at(next)), slot.start.num_top_prompt_logprobs);
    }
  }
  if (chunk.sample) {
    const TokenLogprob sampled = Sample(prefix, seed, slot.start.choice, mask);
    report(prefix, sampled, slot.start.sampling.num_top_logprobs);
    tokens.push_back(sampled.token);
  }
  result.num_logprobs = static_cast<int>(logprobs.size());
  return result;
}

bool FakeWorker::TryRelease(const Release& release) {
  if (release.epoch != epoch_) return true;
  if (release.after_step > last_step_) return false;
  for (const SequenceId sequence : release.sequences) {
    const auto node = slots_.extract(sequence);
    if (!node) continue;
    for (const BlockId block : node.mapped().blocks) --num_holders_[block.value()];
  }
  return true;
}

}  // namespace cistern::simulation
