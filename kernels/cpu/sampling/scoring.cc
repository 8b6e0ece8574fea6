// A thread computes a few rows of one slice of the vocabulary, and summarises them while they are
// still in its cache. Only the summaries go to the tile, and only the merged summary goes to other
// ranks.
#include "kernels/cpu/sampling/scoring.h"

#include <algorithm>
#include <memory>

#include "kernels/cpu/indexing.h"
#include "kernels/cpu/matmul/matmul.h"
#include "kernels/cpu/sampling/logit_summary.h"

namespace cistern::cpu {
namespace {

constexpr int kRowsPerTask = 24;

// Rows that were a power of two apart would compete for the same cache sets.
constexpr int kLogitsStride = kSliceTokens + 16;
constexpr int kLogitsFloats = kRowsPerTask * kLogitsStride;
static_assert((sizeof(float) * kLogitsFloats) + kMinProductScratchBytes <= kMinPrivateScratchBytes);

struct SliceResult {
  LogitSummary summary;
  float target_logit = 0;  // If the target is in the slice.
};
static_assert(sizeof(SliceResult) <= LogitsTileFloats(1) * sizeof(float));
static_assert(sizeof(SliceResult) <= kMaxPartialScoreBytes);

// Some rows against one rank's tokens.
struct Scoring {
  int num_slices() const { return CeilDiv(own.count, kSliceTokens); }

  KernelChoice kernels;
  FloatTensor x;
  std::span<const ScoreRow> rows;
  Matrix head;
  TokenRange own;
  SliceResult* results = nullptr;  // [rows, slices].
};

// Fills in one slice for a task's rows. Slice 0 must come before any other.
void ScoreSlice(const Scoring& scoring, int first_row, int slice, std::span<float> scratch) {
  const int num_rows = std::min(kRowsPerTask, scoring.x.rows - first_row);
  const int first_output = slice * kSliceTokens;
  const TokenRange tokens = {scoring.own.first + first_output,
                             std::min(kSliceTokens, scoring.own.count - first_output)};
  const FloatTensor out = {.data = scratch.data(), .rows = num_rows, .cols = kLogitsStride};
  MatMulSlice(scoring.kernels,
              {.x = scoring.x.Rows(first_row, num_rows),
               .first_output = first_output,
               .num_outputs = tokens.count,
               .out = out,
               .is_head = true},
              scoring.head, scratch.subspan(kLogitsFloats));
  for (int i = 0; i < num_rows; ++i) {
    const auto [target, num_top] = scoring.rows[first_row + i];
    const std::span logits(RowOf(out, i), tokens.count);
    SliceResult* slices = RowOf(scoring.results, first_row + i, scoring.num_slices());
    SliceResult result = {.summary = slice == 0 ? LogitSummary(num_top)
                                                : slices[0].summary.ForLaterSlice()};
    result.summary.Add(tokens.first, logits);
    if (tokens.Contains(target)) result.target_logit = logits[target - tokens.first];
    std::construct_at(&slices[slice], result);
  }
}

// Merges `count` results that are `stride` apart. Only the one that holds the target has a nonzero
// target_logit.
SliceResult Merge(const SliceResult* results, int count, int stride, int num_top) {
  SliceResult merged = {.summary = LogitSummary(num_top)};
  for (int i = 0; i < count; ++i) {
    merged.summary.Merge(RowOf(results, i, stride)->summary);
    merged.target_logit += RowOf(results, i, stride)->target_logit;
  }
  return merged;
}

void ScoreRows(Workspace& workspace, Exchange& exchange, const Scoring& scoring,
               std::span<RowLogprobs> out) {
  const int num_rows = scoring.x.rows;
  const int num_slices = scoring.num_slices();
  const int num_blocks = CeilDiv(num_rows, kRowsPerTask);
  const auto score_block = [&](int task, int thread) {
    ScoreSlice(scoring, task % num_blocks * kRowsPerTask, task / num_blocks,
               workspace.PrivateScratch(thread));
  };
  workspace.ParallelFor(num_blocks, score_block);
  workspace.ParallelFor((num_slices - 1) * num_blocks,
                        [&](int task, int thread) { score_block(num_blocks + task, thread); });

  const Peers& peers = exchange.peers();
  const auto finish = [&](int row, const SliceResult& whole) {
    out[row] = whole.summary.Logprobs(scoring.rows[row].target, whole.target_logit);
  };
  workspace.ParallelFor(num_rows, [&](int row, int /*thread*/) {
    const SliceResult own =
        Merge(RowOf(scoring.results, row, num_slices), num_slices, 1, scoring.rows[row].num_top);
    if (peers.alone()) {
      finish(row, own);
    } else {
      std::construct_at(&peers.OwnPart<SliceResult>(num_rows)[row], own);
    }
  });
  if (peers.alone()) return;
  const std::span<const SliceResult> of_ranks = exchange.Gather<SliceResult>(num_rows);
  for (int row = 0; row < num_rows && exchange.ok(); ++row) {
    finish(row, Merge(&of_ranks[row], peers.num_ranks, num_rows, scoring.rows[row].num_top));
  }
}

}  // namespace

void Score(Workspace& workspace, Exchange& exchange, FloatTensor x, const Matrix& head,
           std::span<const ScoreRow> rows, std::span<float> tile, std::span<RowLogprobs> out) {
  // The same on every rank, though the last may have fewer tokens.
  const size_t bytes_per_row = CeilDiv(head.rows, kSliceTokens) * sizeof(SliceResult);
  const int max_rows = static_cast<int>(tile.size_bytes() / bytes_per_row);
  for (int first = 0; first < x.rows; first += max_rows) {
    ScoreRows(workspace, exchange,
              {.kernels = workspace.kernels(),
               .x = x.Rows(first, std::min(max_rows, x.rows - first)),
               .rows = rows.subspan(first),
               .head = head,
               .own = TokensOfRank(head, exchange.peers().rank),
               .results = reinterpret_cast<SliceResult*>(tile.data())},
              out.subspan(first));
  }
}

}  // namespace cistern::cpu
