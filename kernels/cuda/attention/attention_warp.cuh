// One warp's share of attention, except for the two matrix products: which queries it has, their
// softmax so far, and where their results go.
//
// A query's result depends on no other query and on no tile that it cannot see.
#pragma once

#include <array>
#include <limits>
#include <numbers>

#include "kernels/cuda/attention/attention_parts.h"
#include "kernels/cuda/device/tensor_cores.cuh"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {

// Each lane works on two of its warp's queries, Lane() / 4 and the one eight further on. These are
// its sides 0 and 1. Of every eight columns of scores or output, it holds two, starting at the
// column returned here.
__device__ inline int FirstColumn() { return 2 * (Lane() % 4); }

__device__ inline float* PartialOf(const AttentionArgs& args, ptrdiff_t partial, int head) {
  return args.partials + (((partial * args.num_heads()) + head) * PartialFloats(args.kv.head_size));
}

// 2^x in one instruction, which gives zero in place of a subnormal number.
__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// What one side of a lane works on.
struct Query {
  bool exists = false;
  int row_in_item = 0;
  int head = 0;
};

// A block's share of an item: some of the queries for one KV head, and the positions that they see.
// Tiles before a window are left out.
struct BlockShare {
  __device__ BlockShare(const AttentionArgs& args, const AttentionItem& of_item, int most_queries,
                        int tile_tokens)
      : item(of_item),
        queries_between_warps(most_queries > kQueriesPerWarp ? kQueriesPerWarp : 0),
        group_size(args.group_size()),
        kv_head(BlockX() % args.kv.num_kv_heads),
        first_query(BlockX() / args.kv.num_kv_heads * most_queries),
        end_query(min(first_query + most_queries,
                      min(item.num_rows, args.out.rows - item.first_row) * group_size)),
        kv_begin(
            max(item.kv_begin, args.rules.FirstVisible(item.position + (first_query / group_size)) /
                                   tile_tokens * tile_tokens)),
        kv_end(min(item.kv_end, item.position + CeilDiv(end_query, group_size))) {}

  __device__ int num_queries() const { return end_query - first_query; }

  // The block's first warps have its queries. If one warp could hold them all, every warp has them.
  __device__ Query QueryOn(int side) const {
    const int index = first_query + (Warp() * queries_between_warps) + (Lane() / 4) + (8 * side);
    return {index < end_query, index / group_size, (kv_head * group_size) + (index % group_size)};
  }

  AttentionItem item;
  int queries_between_warps;
  int group_size;
  int kv_head;
  int first_query;
  int end_query;
  int kv_begin;
  int kv_end;
};

template <typename T, int kHeadSize, int kTileTokens>
class AttentionWarp {
 public:
  // As the tensor cores take and give them: 16 columns to an operand, and 8 to a tile of sums.
  using Queries = std::array<FourTiles, kHeadSize / 16>;
  using Scores = std::array<Sums, kTileTokens / 8>;
  using Weights = std::array<FourTiles, kTileTokens / 16>;
  using Output = std::array<Sums, kHeadSize / 8>;

  // What the output so far must be multiplied by, on each side.
  using Shrink = std::array<float, 2>;

  // All that one warp must know of another that has the same queries.
  struct State {
    float4 output[kHeadSize / 8][kWarpSize];
    float4 softmax[kWarpSize];
  };

  // A query that does not exist is zeros.
  __device__ AttentionWarp(const AttentionArgs& args, const BlockShare& share)
      : args_(args), share_(share) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Query query = share.QueryOn(side);
      position_[side] = share.item.position + query.row_in_item;
      const T* own = RowOf<T>(args.qkv, share.item.first_row + query.row_in_item) +
                     (query.head * kHeadSize) + FirstColumn();
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i) {
        queries[i / 2][side + (2 * (i % 2))] =
            query.exists ? *reinterpret_cast<const uint32_t*>(own + (8 * i)) : 0;
      }
    }
  }

  // Turns the products with the tile of keys from position `first` into weights, in place.
  __device__ Shrink Weigh(Scores& scores, int first) {
    const AttentionRules& rules = args_.rules;
    const int first_col = first + FirstColumn();
    if (!rules.slopes.empty()) {
      AddSlope(0, scores, position_[0] - first_col);
      AddSlope(1, scores, position_[1] - first_col);
    }
    // Most tiles need neither mask. Side 1 is never at an earlier position than side 0.
    const int last = share_.kv_end - 1;
    if (first + kTileTokens - 1 > min(position_[0], last)) {
      Hide(scores, [&](int side, int col) { return col > min(position_[side], last) - first_col; });
    }
    if (first <= position_[1] - rules.window) {
      Hide(scores,
           [&](int side, int col) { return col <= position_[side] - rules.window - first_col; });
    }
    return {Exponentiate(0, scores), Exponentiate(1, scores)};
  }

  // The sums of one product are already where the next wants its left operand.
  __device__ static Weights Narrow(const Scores& scores) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < kTileTokens / 4; ++i) {
      weights[i / 4][i % 4] = Pack<T>(scores[i / 2][2 * (i % 2)], scores[i / 2][(2 * (i % 2)) + 1]);
    }
    return weights;
  }

  __device__ void ShrinkOutput(const Shrink& shrink) {
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; ++i) output[i / 4][i % 4] *= shrink[i % 4 / 2];
  }

  __device__ void Save(State& state) const {
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) {
      state.output[i][Lane()] = {output[i][0], output[i][1], output[i][2], output[i][3]};
    }
    state.softmax[Lane()] = {max_score_[0], max_score_[1], weight_sum_[0], weight_sum_[1]};
  }

  // Adds what another warp found at other positions.
  __device__ void Absorb(const State& other) {
    const float4 softmax = other.softmax[Lane()];
    const Shrink own = {RaiseMax(0, softmax.x), RaiseMax(1, softmax.y)};
    const Shrink theirs = {Exp2(softmax.x - max_score_[0]), Exp2(softmax.y - max_score_[1])};
    weight_sum_[0] = fmaf(softmax.z, theirs[0], weight_sum_[0]);
    weight_sum_[1] = fmaf(softmax.w, theirs[1], weight_sum_[1]);
    ShrinkOutput(own);
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) {
      const float4 term = other.output[i][Lane()];
      output[i] = {fmaf(term.x, theirs[0], output[i][0]), fmaf(term.y, theirs[0], output[i][1]),
                   fmaf(term.z, theirs[1], output[i][2]), fmaf(term.w, theirs[1], output[i][3])};
    }
  }

  __device__ void StoreResults() const {
    Store(0);
    Store(1);
  }

  Queries queries;
  Output output{};  // Not yet divided by the sum of the weights.

 private:
  static constexpr int kScoresPerSide = kTileTokens / 4;

  // Finite, so that a tile before a query's window leaves it with no weight rather than with NaN.
  static constexpr float kNoScore = std::numeric_limits<float>::lowest();

  __device__ static float& At(Scores& scores, int side, int i) {
    return scores[i / 2][(2 * side) + (i % 2)];
  }

  // Counted from FirstColumn().
  __device__ static int ColumnOf(int i) { return (i / 2 * 8) + (i % 2); }

  __device__ void AddSlope(int side, Scores& scores, int query_col) const {
    const AttentionRules& rules = args_.rules;
    const float slope = __fdividef(rules.slopes[share_.QueryOn(side).head], rules.scale);
    const float at_first = static_cast<float>(-query_col) * slope;
#pragma unroll
    for (int i = 0; i < kScoresPerSide; ++i) {
      At(scores, side, i) += fmaf(static_cast<float>(ColumnOf(i)), slope, at_first);
    }
  }

  template <typename IsHidden>
  __device__ static void Hide(Scores& scores, const IsHidden& is_hidden) {
#pragma unroll
    for (int i = 0; i < 2 * kScoresPerSide; ++i) {
      if (is_hidden(i % 2, ColumnOf(i / 2))) At(scores, i % 2, i / 2) = -kInfinity;
    }
  }

  // Rescales the sum of the weights to the new maximum, and returns the factor.
  __device__ float RaiseMax(int side, float score) {
    const float max_score = fmaxf(max_score_[side], score);
    const float shrink = Exp2(max_score_[side] - max_score);
    max_score_[side] = max_score;
    weight_sum_[side] *= shrink;
    return shrink;
  }

  // Scores are powers of two.
  __device__ float Exponentiate(int side, Scores& scores) {
    const float scale = args_.rules.scale * std::numbers::log2e_v<float>;
    float largest = At(scores, side, 0);
#pragma unroll
    for (int i = 1; i < kScoresPerSide; ++i) largest = fmaxf(largest, At(scores, side, i));
    const float shrink = RaiseMax(side, WarpReduce<4>(largest, Larger()) * scale);
#pragma unroll
    for (int i = 0; i < kScoresPerSide; ++i) {
      At(scores, side, i) = Exp2(fmaf(At(scores, side, i), scale, -max_score_[side]));
      weight_sum_[side] += At(scores, side, i);
    }
    return shrink;
  }

  __device__ void Store(int side) const {
    const float weight_sum = WarpReduce<4>(weight_sum_[side], Plus());
    const Query query = share_.QueryOn(side);
    const AttentionItem& item = share_.item;
    if (!query.exists) return;
    if (item.first_partial >= 0) {
      float* partial = PartialOf(args_, item.first_partial + query.row_in_item, query.head);
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i) {
        *reinterpret_cast<float2*>(partial + (8 * i) + FirstColumn()) = {output[i][2 * side],
                                                                         output[i][(2 * side) + 1]};
      }
      if (FirstColumn() == 0) {
        *reinterpret_cast<float2*>(partial + kHeadSize) = {max_score_[side], weight_sum};
      }
      return;
    }
    T* out = RowOf<T>(args_.out, item.first_row + query.row_in_item) + (query.head * kHeadSize);
    const float factor = item.kv_end == 0 ? 0 : __fdividef(1, weight_sum);
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) {
      *reinterpret_cast<uint32_t*>(out + (8 * i) + FirstColumn()) =
          Pack<T>(output[i][2 * side] * factor, output[i][(2 * side) + 1] * factor);
    }
  }

  const AttentionArgs& args_;
  const BlockShare& share_;
  std::array<int, 2> position_{};
  std::array<float, 2> max_score_ = {kNoScore, kNoScore};
  std::array<float, 2> weight_sum_{};  // Of this lane's columns.
};

}  // namespace cistern::cuda
