// One warp's share of attention: 16 queries against a tile of keys and values at a time, with the
// softmax kept up to date as it goes.
//
// Prefill and decode both come through here, and a query's result depends on no other query and on
// no tile that it cannot see. So a context that is not cut gives the same bits in either.
#pragma once

#include <array>
#include <limits>

#include "kernels/cuda/batch_plan.h"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/cuda/threads.cuh"

namespace cistern::cuda {

inline constexpr int kQueriesPerWarp = 16;

// In shared memory. The padding puts the eight rows that are read together in different banks.
template <typename T, int kHeadSize>
struct alignas(16) KvTile {
  T keys[kKvTileTokens][kHeadSize + kVectorSize];
  T values[kKvTileTokens][kHeadSize + kVectorSize];
};

// Each lane has a part in two queries, Lane() / 4 and the one eight further on: its sides 0 and 1.
// Of every eight columns, of scores or of output, it holds the two from FirstColumn().
__device__ inline int QueryOnSide(int side) { return (Lane() / 4) + (8 * side); }
__device__ inline int FirstColumn() { return 2 * (Lane() % 4); }

// What makes a product of a query and a key into a score, which is a power of two.
struct Scoring {
  float scale = 1;
  int window = 0;
  const float* slopes = nullptr;  // One for each of the warp's queries.
};

// It has a window and slopes only if `kByDistance`.
template <typename T, int kHeadSize, bool kByDistance>
class AttentionWarp {
 public:
  static constexpr int kOutputTiles = kHeadSize / 8;

  // A null query is zeros.
  __device__ void SetQuery(int side, const T* query, int position) {
    last_position_[side] = position;
    const auto pair_at = [query](int col) {
      return query == nullptr ? 0 : *reinterpret_cast<const uint32_t*>(query + col + FirstColumn());
    };
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      queries_[i][side] = pair_at(16 * i);
      queries_[i][side + 2] = pair_at((16 * i) + 8);
    }
  }

  __device__ void Add(const KvTile<T, kHeadSize>& tile, int first_position,
                      const Scoring& scoring) {
    Scores scores = MultiplyByKeys(tile);
    Weigh(0, first_position, scoring, scores);
    Weigh(1, first_position, scoring, scores);
    AddValues(scores, tile);
  }

  // The results so far. The output has yet to be divided by the sum of the weights, for which the
  // whole warp must ask.
  __device__ float max_score(int side) const { return max_score_[side]; }
  __device__ float WeightSum(int side) const { return WarpReduce<4>(weight_sum_[side], Plus()); }
  __device__ float2 output(int side, int tile) const {
    return {output_[tile][2 * side], output_[tile][(2 * side) + 1]};
  }

 private:
  using Scores = std::array<Sums, kKvTileTokens / 8>;

  // Finite, so that a tile before a query's window leaves it with no weight rather than with NaN.
  static constexpr float kNoScore = std::numeric_limits<float>::lowest();

  __device__ Scores MultiplyByKeys(const KvTile<T, kHeadSize>& tile) const {
    const int row = (Lane() % 8) + (Lane() / 16 * 8);
    const int col = Lane() / 8 % 2 * 8;
    Scores scores{};
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
#pragma unroll
      for (int token = 0; token < kKvTileTokens; token += 16) {
        const FourTiles keys = LoadTiles(&tile.keys[token + row][(16 * i) + col]);
        MultiplyAdd<T>(queries_[i], keys[0], keys[1], scores[token / 8]);
        MultiplyAdd<T>(queries_[i], keys[2], keys[3], scores[(token / 8) + 1]);
      }
    }
    return scores;
  }

  // Turns one side's scores into weights, and rescales what came before to the new maximum.
  __device__ void Weigh(int side, int first_position, const Scoring& scoring, Scores& scores) {
    const auto score_at = [&](int i) -> float& { return scores[i / 2][(2 * side) + (i % 2)]; };
    const int last_visible = last_position_[side] - first_position - FirstColumn();
    const float slope = kByDistance ? scoring.slopes[QueryOnSide(side)] : 0;
    float max_score = max_score_[side];
#pragma unroll
    for (int i = 0; i < kKvTileTokens / 4; ++i) {
      const int col = (i / 2 * 8) + (i % 2);
      float score = score_at(i) * scoring.scale;
      if constexpr (kByDistance) {
        score += fmaf(static_cast<float>(col), slope, static_cast<float>(-last_visible) * slope);
        if (col <= last_visible - scoring.window) score = -kInfinity;
      }
      score_at(i) = col <= last_visible ? score : -kInfinity;
      max_score = fmaxf(max_score, score_at(i));
    }
    max_score = WarpReduce<4>(max_score, Larger());

    const float shrink = exp2f(max_score_[side] - max_score);
    max_score_[side] = max_score;
    weight_sum_[side] *= shrink;
#pragma unroll
    for (int i = 0; i < kOutputTiles; ++i) {
      output_[i][2 * side] *= shrink;
      output_[i][(2 * side) + 1] *= shrink;
    }
#pragma unroll
    for (int i = 0; i < kKvTileTokens / 4; ++i) {
      score_at(i) = exp2f(score_at(i) - max_score);
      weight_sum_[side] += score_at(i);
    }
  }

  // The sums of one product are already where the next wants its left operand.
  __device__ void AddValues(const Scores& weights, const KvTile<T, kHeadSize>& tile) {
    const int row = Lane() % 16;
    const int col = Lane() / 16 * 8;
#pragma unroll
    for (int token = 0; token < kKvTileTokens; token += 16) {
      const Sums& left = weights[token / 8];
      const Sums& right = weights[(token / 8) + 1];
      const FourTiles packed = {Pack<T>(left[0], left[1]), Pack<T>(left[2], left[3]),
                                Pack<T>(right[0], right[1]), Pack<T>(right[2], right[3])};
#pragma unroll
      for (int i = 0; i < kOutputTiles; i += 2) {
        const FourTiles values = LoadTransposedTiles(&tile.values[token + row][(8 * i) + col]);
        MultiplyAdd<T>(packed, values[0], values[1], output_[i]);
        MultiplyAdd<T>(packed, values[2], values[3], output_[i + 1]);
      }
    }
  }

  std::array<FourTiles, kHeadSize / 16> queries_{};
  std::array<int, 2> last_position_{};
  std::array<float, 2> max_score_ = {kNoScore, kNoScore};
  std::array<float, 2> weight_sum_{};  // Of this lane's columns.
  std::array<Sums, kOutputTiles> output_{};
};

}  // namespace cistern::cuda
