// Chooses a token from a row of scores: logits after biases, bans and penalties.
//
// top_k and top_p each keep the tokens whose sort key is over some threshold. Histograms find it a
// digit at a time, so nothing is sorted. Weights are integers, so the order in which atomics add
// them changes nothing.
#pragma once

#include <cstdint>

#include "common/sampling_params.h"
#include "kernels/cuda/sampling/score_row.cuh"

namespace cistern::cuda {

// The item at which a running sum reaches a goal, and how much of the goal was left for it.
struct Crossing {
  int index;
  uint64_t rest;
};

// Over size_of(0) to size_of(count - 1), whose sum must reach `goal`, which is over zero.
template <typename SizeOf>
__device__ Crossing FindCrossing(int count, uint64_t goal, const SizeOf& size_of) {
  __shared__ Crossing found;
  const int share = CeilDiv(count, NumThreads());
  const int first = Thread() * share;
  const int end = min(first + share, count);
  uint64_t sum = 0;
  for (int i = first; i < end; ++i) sum += size_of(i);

  const uint64_t before = SumBefore(sum);
  if (before < goal && goal <= before + sum) {
    Crossing crossing{first, goal - before};
    while (size_of(crossing.index) < crossing.rest) crossing.rest -= size_of(crossing.index++);
    found = crossing;
  }
  __syncthreads();
  return found;
}

// 64-bit sums, from the 32-bit atomics that shared memory has.
struct Histogram {
  static constexpr unsigned kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;

  __device__ void Clear() {
    for (int bin = Thread(); bin < kBins; bin += NumThreads()) low[bin] = high[bin] = 0;
  }
  __device__ void Add(int bin, uint64_t amount) {
    if (amount == 0) return;
    const uint64_t sum = amount + atomicAdd(&low[bin], static_cast<uint32_t>(amount));
    if (sum >> 32U != 0) atomicAdd(&high[bin], static_cast<uint32_t>(sum >> 32U));
  }
  __device__ uint64_t operator[](int bin) const { return (uint64_t{high[bin]} << 32U) | low[bin]; }

  uint32_t low[kBins];
  uint32_t high[kBins];
};

// The tokens that may yet be drawn, each with a weight in proportion to its probability.
class Candidates {
 public:
  __device__ Candidates(const ScoreRowView& row, float max_score, const SamplingRules& rules)
      : row_(row),
        max_score_(max_score),
        inverse_temperature_(1 / rules.temperature),
        min_p_(rules.min_p) {}

  // A mask may ban nearly every token, and their atomics would all queue at one bin. So under a
  // mask the banned tokens are not counted, which takes a pass to see if enough others are left.
  __device__ void KeepBest(int count, bool masked) {
    const auto size_of = [masked](float score, TokenId /*token*/) {
      return uint64_t{masked && score == -kInfinity ? 0U : 1U};
    };
    if (masked) {
      uint64_t num_left = 0;
      row_.ForOwn([&](float score, TokenId token) { num_left += size_of(score, token); });
      if (BlockReduce(num_left, Plus()) <= static_cast<uint64_t>(count)) return;
    }
    floor_ = FindFloor(count, size_of);
  }

  // Keeps the fewest of the best that have this share of the weight.
  __device__ void KeepShare(double share) {
    const uint64_t total = WeighWarps();
    floor_ = FindFloor(Within(ceil(share * static_cast<double>(total)), total),
                       [this](float score, TokenId token) { return WeightOf(score, token); });
  }

  // The token at which the cumulative probability, in order of id, passes `uniform`.
  __device__ TokenId Pick(double uniform) const {
    const uint64_t total = WeighWarps();
    const uint64_t goal = Within((uniform * static_cast<double>(total)) + 1, total);
    const Crossing warp = FindCrossing(NumWarps(), goal, [](int i) { return WarpWeights()[i]; });
    const TokenId first = warp.index * TokensPerWarp();
    const auto weight_at = [&](int i) { return WeightOf(row_.scores[first + i], first + i); };
    const int count = min(TokensPerWarp(), row_.vocab_size - first);
    return first + FindCrossing(count, warp.rest, weight_at).index;
  }

 private:
  // Of the best token. The largest vocabulary's sum still fits.
  static constexpr float kFullWeight = 0x1p40F;

  __device__ static uint64_t Within(double goal, uint64_t total) {
    return min(max(static_cast<uint64_t>(goal), uint64_t{1}), total);
  }

  __device__ static uint64_t* WarpWeights() {
    __shared__ uint64_t weights[kMaxWarps];
    return weights;
  }

  __device__ uint64_t WeightOf(float score, TokenId token) const {
    const float weight = __expf((score - max_score_) * inverse_temperature_);
    const bool kept = weight >= min_p_ && SortKeyOf(score, token) >= floor_;
    return kept ? static_cast<uint64_t>(weight * kFullWeight) : 0;
  }

  __device__ int TokensPerWarp() const {
    return RoundUp(CeilDiv(row_.vocab_size, NumWarps()), kWarpSize);
  }

  // Each warp weighs a range of ids, into WarpWeights(). Returns their sum.
  __device__ uint64_t WeighWarps() const {
    const TokenId end = min((Warp() + 1) * TokensPerWarp(), row_.vocab_size);
    uint64_t sum = 0;
#pragma unroll 8
    for (TokenId token = (Warp() * TokensPerWarp()) + Lane(); token < end; token += kWarpSize) {
      sum += WeightOf(row_.scores[token], token);
    }
    sum = WarpReduce(sum, Plus());
    if (Lane() == 0) WarpWeights()[Warp()] = sum;
    return BlockReduce(Lane() == 0 ? sum : 0, Plus());
  }

  __device__ static Histogram& SharedHistogram() {
    __shared__ Histogram histogram;
    return histogram;
  }

  // The highest sort key from which size_of(score, token) adds up to `goal`.
  template <typename SizeOf>
  __device__ SortKey FindFloor(uint64_t goal, const SizeOf& size_of) const {
    static_assert(kSortKeyBits % Histogram::kDigitBits == 0);
    constexpr int kLastBin = Histogram::kBins - 1;
    Histogram& histogram = SharedHistogram();
    SortKey known = 0;  // The floor's leading digits.
    unsigned unknown_bits = kSortKeyBits;
    for (bool done = false; !done;) {
      histogram.Clear();
      __syncthreads();
      // Most scores are then skipped after two comparisons. A bound that is NaN skips none.
      const float lowest = ScoreOf(known << unknown_bits);
      const float highest = ScoreOf(((known + 1) << unknown_bits) - 1);
      unknown_bits -= Histogram::kDigitBits;
      row_.ForOwn([&](float score, TokenId token) {
        if (score < lowest || score > highest) return;
        const SortKey digits = SortKeyOf(score, token) >> unknown_bits;
        if (digits >> Histogram::kDigitBits != known) return;
        histogram.Add(static_cast<int>(digits % Histogram::kBins), size_of(score, token));
      });
      __syncthreads();

      const Crossing crossing =
          FindCrossing(Histogram::kBins, goal, [&](int i) { return histogram[kLastBin - i]; });
      const int bin = kLastBin - crossing.index;
      known = (known << Histogram::kDigitBits) + bin;
      goal = crossing.rest;
      done = unknown_bits == 0 || goal == histogram[bin];
      __syncthreads();
    }
    return max(known << unknown_bits, floor_);
  }

  ScoreRowView row_;
  float max_score_;
  float inverse_temperature_;
  float min_p_;
  SortKey floor_ = 0;
};

// Applies the temperature, min_p, top_k and top_p. `best` has a finite score, and none is NaN.
__device__ inline TokenId Draw(const ScoreRowView& row, SortKey best, bool masked,
                               const SamplingRules& rules, double uniform) {
  if (rules.temperature < kMinTemperature || rules.top_k == 1 || rules.top_p <= 0) {
    return TokenOf(best);
  }
  Candidates candidates(row, ScoreOf(best), rules);
  if (rules.top_k > 0 && rules.top_k < row.vocab_size) candidates.KeepBest(rules.top_k, masked);
  if (rules.top_p < 1) candidates.KeepShare(rules.top_p);
  return candidates.Pick(uniform);
}

}  // namespace cistern::cuda
