// What logprobs need to know of a row of logits, found by one block.
#pragma once

#include "kernels/cuda/sampling/score_row.cuh"

namespace cistern::cuda {

// It decides the order of a sum, so it depends on nothing but the vocabulary.
constexpr int ThreadsPerRow(int vocab_size) { return ThreadsFor(vocab_size / 16); }

struct Summary {
  __device__ TokenLogprob Logprob(TokenId token, float logit) const {
    constexpr float kLowest = std::numeric_limits<float>::lowest();
    return {token, finite ? fmaxf(logit - ScoreOf(best) - logf(sum), kLowest) : kNaN};
  }

  bool finite = false;
  SortKey best = 0;
  SortKey best_own = 0;  // Of this thread's tokens.
  float sum = 0;         // Of e^(logit - the best).
};

__device__ inline Summary Summarize(const ScoreRowView& logits) {
  bool finite = true;
  SortKey best_own = 0;
  logits.ForOwn([&](float logit, TokenId token) {
    finite = finite && isfinite(logit);
    best_own = Larger()(best_own, SortKeyOf(logit, token));
  });
  Summary summary{.finite = __syncthreads_and(finite ? 1 : 0) != 0,
                  .best = BlockReduce(best_own, Larger()),
                  .best_own = best_own};
  const float max_logit = ScoreOf(summary.best);
  float sum = 0;
  logits.ForOwn([&](float logit, TokenId /*token*/) { sum += __expf(logit - max_logit); });
  summary.sum = BlockReduce(sum, Plus());
  return summary;
}

// Calls visit(i, sort key) on one thread for each of the `count` best, which must exist.
template <typename Visit>
__device__ void ForTop(const ScoreRowView& logits, const Summary& summary, int count,
                       const Visit& visit) {
  SortKey best_own = summary.best_own;
  for (int i = 0; i < count; ++i) {
    const SortKey taken = BlockReduce(best_own, Larger());
    const SortKey next = logits.NextOfOwner(taken);
    if (Thread() == ScoreRowView::OwnerOf(TokenOf(taken))) {
      visit(i, taken);
      best_own = next;
    }
  }
}

}  // namespace cistern::cuda
