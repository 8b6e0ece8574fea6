// Logprobs and draws from a tile of logits. One block takes row BlockX().
#include "kernels/cuda/device/kv_pool.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/sampling/draw.cuh"
#include "kernels/cuda/sampling/summary.cuh"
#include "kernels/uniform.h"

namespace cistern::cuda {
namespace {

constexpr float kBanned = -kInfinity;

// Fills in `out`, except for its chosen token.
__device__ Summary SummarizeInto(const ScoreRowView& logits, int num_top, RowLogprobs& out) {
  const Summary summary = Summarize(logits);
  if (Thread() == 0) out.finite = summary.finite;
  ForTop(logits, summary, num_top,
         [&](int i, SortKey key) { out.top[i] = summary.Logprob(TokenOf(key), ScoreOf(key)); });
  return summary;
}

// An extreme bias or penalty must neither ban a token nor make a score that cannot be subtracted.
__device__ float Saturate(double score) {
  constexpr double kMax = std::numeric_limits<float>::max();
  return static_cast<float>(fmin(fmax(score, -kMax), kMax));
}

// Until a token of the sequence has been penalised, its place among the scores holds how often it
// was generated. The count is added to these bits, so it is a NaN, which no score is.
constexpr int kZeroCount = 0x7F800001;

// Takes time in proportion to the sequence, not to the vocabulary. Ends with a barrier.
template <typename Visit>
__device__ void ForTokensFrom(int first, const SampleRow& row, const TokenId* pool_tokens,
                              const Visit& visit) {
  for (int position = first + Thread(); position < row.position; position += NumThreads()) {
    visit(pool_tokens[SlotOf(row.block_table, position)]);
  }
  __syncthreads();
}

__device__ float Penalize(double score, int count, const SamplingRules& rules) {
  score = score > 0 ? score / rules.repetition_penalty : score * rules.repetition_penalty;
  if (count > 0) score -= (count * double{rules.frequency_penalty}) + rules.presence_penalty;
  return Saturate(score);
}

__device__ bool Allows(const uint32_t* mask, TokenId token) {
  return ((mask[token / 32] >> (token % 32U)) & 1U) != 0;
}

// Copies a row, which may be `to` itself, and bans what the mask forbids. Ends with a barrier.
__device__ void CopyAllowed(const ScoreRowView& from, const uint32_t* mask, float* to) {
  constexpr uint32_t kAll = (1U << kVectorSize) - 1;
  for (int i = Thread() * kVectorSize; i < from.vocab_size; i += NumThreads() * kVectorSize) {
    const uint32_t allowed = mask == nullptr ? kAll : (mask[i / 32] >> (i % 32U)) & kAll;
    Vector scores = allowed == 0 ? Vector() : Load(from.scores + i);
#pragma unroll
    for (unsigned j = 0; j < kVectorSize; ++j) {
      if ((allowed & (1U << j)) == 0) scores[j] = kBanned;
    }
    Store(scores, to + i);
  }
  __syncthreads();
}

// Fills `scores` with the logits after the row's biases, penalties, mask and bans.
__device__ void Adjust(const ScoreRowView& logits, const SampleRow& row, const uint32_t* mask,
                       const TokenId* pool_tokens, float* scores) {
  CopyAllowed(logits, mask, scores);
  if (row.rules.has_penalties()) {
    int* counts = reinterpret_cast<int*>(scores);
    ForTokensFrom(0, row, pool_tokens, [&](TokenId token) { counts[token] = kZeroCount; });
    ForTokensFrom(row.num_prompt_tokens, row, pool_tokens,
                  [&](TokenId token) { atomicAdd(&counts[token], 1); });
  }
  const auto penalized = [&](float score, float count) {
    return Penalize(score, __float_as_int(count) - kZeroCount, row.rules);
  };
  for (int i = Thread(); i < std::ssize(row.logit_bias); i += NumThreads()) {
    const LogitBias entry = row.logit_bias[i];
    const float biased = Saturate(double{logits.scores[entry.token]} + entry.bias);
    const float held = scores[entry.token];
    scores[entry.token] = isnan(held) ? penalized(biased, held) : biased;
  }
  __syncthreads();
  if (row.rules.has_penalties()) {
    // Threads that have the same token either write the same score, or find it written.
    ForTokensFrom(0, row, pool_tokens, [&](TokenId token) {
      const float held = scores[token];
      if (isnan(held)) scores[token] = penalized(logits.scores[token], held);
    });
  }
  // Biases and penalties start again from the logits, so they may have brought tokens back.
  if (mask != nullptr && (row.rules.has_penalties() || !row.logit_bias.empty())) {
    CopyAllowed({scores, logits.vocab_size}, mask, scores);
  }
  for (int i = Thread(); i < std::ssize(row.banned_tokens); i += NumThreads()) {
    scores[row.banned_tokens[i]] = kBanned;
  }
  __syncthreads();
}

__global__ __launch_bounds__(kMaxThreads) void ScoreRows(const Logits logits, const ScoreRow* rows,
                                                         RowLogprobs* out) {
  const ScoreRow row = rows[BlockX()];
  if (row.num_top == kPaddingRequest) return;
  const ScoreRowView own{RowOf<float>(logits.tile, BlockX()), logits.vocab_size};
  const Summary summary = SummarizeInto(own, row.num_top, out[BlockX()]);
  if (Thread() == 0) out[BlockX()].chosen = summary.Logprob(row.target, own.scores[row.target]);
}

__global__ __launch_bounds__(kMaxThreads) void SampleRows(const Logits logits,
                                                          const SampleRow* rows,
                                                          const uint32_t* const* masks,
                                                          const TokenId* pool_tokens,
                                                          float* scratch, RowLogprobs* out) {
  const SampleRow& row = rows[BlockX()];
  if (row.num_top == kPaddingRequest) return;
  const ScoreRowView own{RowOf<float>(logits.tile, BlockX()), logits.vocab_size};
  const Summary summary = SummarizeInto(own, row.num_top, out[BlockX()]);

  TokenId token = TokenOf(summary.best);
  if (summary.finite) {
    ScoreRowView scores = own;
    SortKey best = summary.best;
    const uint32_t* mask = masks == nullptr ? nullptr : masks[BlockX()];
    // A greedy row needs its mask only if that forbids the likeliest token.
    const bool needs_mask =
        mask != nullptr && (row.rules.temperature >= kMinTemperature || !Allows(mask, token));
    if (needs_mask || row.rules.has_penalties() || !row.logit_bias.empty() ||
        !row.banned_tokens.empty()) {
      float* adjusted = scratch + (ptrdiff_t{BlockX()} * logits.tile.cols);
      Adjust(own, row, mask, pool_tokens, adjusted);
      scores.scores = adjusted;
      best = BlockReduce(scores.BestOwn(), Larger());
    }
    if (ScoreOf(best) != kBanned)
      token = Draw(scores, best, needs_mask, row.rules, UniformFor(row));
  }
  if (Thread() == 0) out[BlockX()].chosen = summary.Logprob(token, own.scores[token]);
}

}  // namespace

void Score(cudaStream_t stream, const Logits& logits, const ScoreRow* rows, RowLogprobs* out) {
  ScoreRows<<<logits.tile.rows, ThreadsPerRow(logits.vocab_size), 0, stream>>>(logits, rows, out);
}

void Sample(cudaStream_t stream, const Logits& logits, const SampleRow* rows,
            const uint32_t* const* masks, const TokenId* pool_tokens, float* scratch,
            RowLogprobs* out) {
  SampleRows<<<logits.tile.rows, ThreadsPerRow(logits.vocab_size), 0, stream>>>(
      logits, rows, masks, pool_tokens, scratch, out);
}

}  // namespace cistern::cuda
