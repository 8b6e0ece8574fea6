#include "worker/runtime/range_checks.h"

#include <algorithm>
#include <limits>
#include <span>
#include <string_view>
#include <type_traits>

#include "kernels/row_masks.h"

namespace cistern {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();
constexpr float kMaxFloat = std::numeric_limits<float>::max();

// Remembers the first value that is out of its range. NaN is always out of range.
class Ranges {
 public:
  template <typename T>
  void Check(std::string_view name, T value, std::type_identity_t<T> min,
             std::type_identity_t<T> max) {
    if (!status_.ok() || (value >= min && value <= max)) return;
    status_ = Invalid("{} is {}, outside {} to {}", name, value, min, max);
  }

  void CheckTokens(std::string_view name, std::span<const TokenId> tokens, int vocab_size) {
    for (const TokenId token : tokens) Check(name, token, 0, vocab_size - 1);
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

void CheckRules(const SamplingRules& rules, Ranges& ranges) {
  ranges.Check("repetition_penalty", rules.repetition_penalty,
               std::numeric_limits<float>::denorm_min(), kMaxFloat);
  ranges.Check("frequency_penalty", rules.frequency_penalty, -kMaxFloat, kMaxFloat);
  ranges.Check("presence_penalty", rules.presence_penalty, -kMaxFloat, kMaxFloat);
  ranges.Check("temperature", rules.temperature, 0, kMaxFloat);
  ranges.Check("min_p", rules.min_p, 0, 1);
  ranges.Check("top_k", rules.top_k, 0, kMaxInt);
  ranges.Check("top_p", rules.top_p, 0, 1);
}

}  // namespace

// The upper bounds only keep every size and index from overflowing.
absl::Status CheckCapacity(const Capacity& capacity) {
  Ranges ranges;
  ranges.Check("num_blocks", capacity.num_blocks, 1, 1 << 26);
  RETURN_IF_ERROR(ranges.status());
  ranges.Check("max_model_len", capacity.max_model_len, 1, capacity.num_blocks * kBlockSize);
  ranges.Check("max_num_seqs", capacity.max_num_seqs, 1, 1 << 20);
  ranges.Check("max_num_batched_tokens", capacity.max_num_batched_tokens, 1, 1 << 24);
  ranges.Check("num_ranks", capacity.num_ranks, 1, 1 << 10);
  ranges.Check("num_threads", capacity.num_threads, 1, 1 << 10);
  return ranges.status();
}

absl::Status CheckStepSize(const StepPlan& plan, const Capacity& capacity) {
  int64_t num_tokens = 0;
  int64_t num_start_tokens = 0;
  for (const Chunk& chunk : plan.chunks) {
    num_tokens += std::max(0, chunk.num_tokens);
    if (chunk.start) num_start_tokens += std::ssize(chunk.start->tokens);
    if (chunk.masked && !capacity.takes_masks) {
      return Invalid("a chunk is masked, but the capacity takes no masks");
    }
  }
  Ranges ranges;
  ranges.Check("the number of chunks", std::ssize(plan.chunks), 0, capacity.max_num_seqs);
  ranges.Check("the sum of num_tokens", num_tokens, 0, capacity.max_num_batched_tokens);
  ranges.Check("the length of the new sequences", num_start_tokens, 0, capacity.max_start_tokens());
  return ranges.status();
}

absl::Status CheckStart(const SequenceStart& start, int vocab_size, int max_model_len) {
  const SamplingParams& sampling = start.sampling;
  const int max_top = std::min(kMaxTopLogprobs, vocab_size);
  Ranges ranges;
  ranges.Check("the number of tokens", std::ssize(start.tokens), 1, max_model_len);
  ranges.CheckTokens("a token", start.tokens, vocab_size);
  ranges.Check<int64_t>("num_prompt_tokens", start.num_prompt_tokens, 1, std::ssize(start.tokens));
  ranges.Check("choice", start.choice, 0, kMaxInt);
  ranges.Check("num_top_prompt_logprobs", start.num_top_prompt_logprobs, 0, max_top);

  CheckRules(sampling.rules, ranges);
  ranges.Check("the number of logit biases", sampling.logit_bias.size(), 0, kMaxLogitBiases);
  for (const LogitBias& entry : sampling.logit_bias) {
    ranges.Check("a biased token", entry.token, 0, vocab_size - 1);
    ranges.Check("a logit bias", entry.bias, -kMaxFloat, kMaxFloat);
  }
  ranges.Check("the number of stop tokens", sampling.stop_tokens.size(), 0, kMaxStopTokens);
  ranges.CheckTokens("a stop token", sampling.stop_tokens, vocab_size);
  ranges.Check("min_tokens", sampling.min_tokens, 0, kMaxInt);
  ranges.Check("num_top_logprobs", sampling.num_top_logprobs, 0, max_top);
  return ranges.status();
}

absl::Status CheckChunk(const Chunk& chunk, const Slot& slot, int max_model_len) {
  const int num_tokens = std::min(slot.num_known_tokens, max_model_len);
  Ranges ranges;
  if (chunk.start) {
    ranges.Check("position", chunk.position, 0, num_tokens - 1);
    if (chunk.position % kBlockSize != 0) {
      return Invalid("position {} of a first chunk is inside a block", chunk.position);
    }
  } else if (chunk.position != slot.num_computed_tokens) {
    return Invalid("position is {}, but {} tokens have been computed", chunk.position,
                   slot.num_computed_tokens);
  }
  RETURN_IF_ERROR(ranges.status());
  ranges.Check("num_tokens", chunk.num_tokens, 1, num_tokens - chunk.position);
  RETURN_IF_ERROR(ranges.status());

  const int end = chunk.position + chunk.num_tokens;
  if (chunk.sample && end != slot.num_known_tokens) {
    return Invalid("cannot sample after {} of {} tokens", end, slot.num_known_tokens);
  }
  if (chunk.masked && !chunk.sample) return Invalid("is masked, but samples nothing");
  ranges.Check("the number of blocks", slot.num_blocks + std::ssize(chunk.new_blocks),
               BlocksFor(num_tokens), BlocksFor(max_model_len));
  if (chunk.num_scored != 0) {
    const int score_end = std::min(end + 1, slot.num_prompt_tokens);
    ranges.Check("score_position", chunk.score_position, chunk.position + 1, score_end - 1);
    ranges.Check<int64_t>("num_scored", chunk.num_scored, 1,
                          int64_t{score_end} - chunk.score_position);
  }
  return ranges.status();
}

absl::Status CheckMasks(const StepMasks& masks, const StepPlan& plan, int vocab_size) {
  if (masks.step != plan.step) return Invalid("the masks are for step {}", masks.step.value());
  const auto num_masked = std::ranges::count_if(plan.chunks, &Chunk::masked);
  if (std::ssize(masks.masks) != num_masked) {
    return Invalid("{} masks for {} masked chunks", masks.masks.size(), num_masked);
  }
  for (const TokenMask& mask : masks.masks) {
    if (mask == nullptr) continue;
    if (std::ssize(*mask) != MaskWordsFor(vocab_size)) {
      return Invalid("a mask has {} words, not {}", mask->size(), MaskWordsFor(vocab_size));
    }
    if (!AllowsAnyBut({}, *mask, vocab_size)) return Invalid("a mask allows no token");
  }
  return absl::OkStatus();
}

}  // namespace cistern
