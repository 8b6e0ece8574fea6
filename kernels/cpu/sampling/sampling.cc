#include "kernels/cpu/sampling/sampling.h"

#include <algorithm>
#include <limits>

#include "kernels/cpu/indexing.h"
#include "kernels/cpu/matmul/matmul.h"
#include "kernels/cpu/sampling/draw.h"
#include "kernels/cpu/sampling/logit_summary.h"
#include "kernels/cpu/sampling/masking.h"
#include "kernels/row_masks.h"
#include "kernels/uniform.h"

namespace cistern::cpu {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

// An extreme bias or penalty must neither ban a token nor make a score that cannot be subtracted.
float Saturate(double score) {
  constexpr double kMax = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(score, -kMax, kMax));
}

// Takes time in proportion to the sequence, not to the vocabulary. `counts` may hold anything.
void Penalize(const SampleRow& row, std::span<const TokenId> pool_tokens, std::span<float> counts,
              std::span<float> scores) {
  constexpr float kDone = -1;
  const auto token_at = [&](int position) {
    return pool_tokens[PoolIndexOf(row.block_table, position)];
  };
  for (int position = 0; position < row.position; ++position) counts[token_at(position)] = 0;
  for (int position = row.num_prompt_tokens; position < row.position; ++position) {
    ++counts[token_at(position)];
  }
  const SamplingRules& rules = row.rules;
  for (int position = 0; position < row.position; ++position) {
    const TokenId token = token_at(position);
    const double count = counts[token];
    if (count == kDone) continue;
    counts[token] = kDone;
    double score = scores[token];
    score = score > 0 ? score / rules.repetition_penalty : score * rules.repetition_penalty;
    if (count > 0) score -= (count * rules.frequency_penalty) + rules.presence_penalty;
    scores[token] = Saturate(score);
  }
}

DrawBuffers CarveBuffers(std::span<float> scratch, size_t vocab_size) {
  const auto size = RoundUp<size_t>(vocab_size, kRunTokens);
  CISTERN_CHECK((2 * size) + (size / kRunTokens) <= scratch.size());
  return {.scores = scratch.first(size),
          .weights = scratch.subspan(size, size),
          .run_maxima = scratch.subspan(2 * size, size / kRunTokens)};
}

bool Allows(std::span<const uint32_t> mask, TokenId token) {
  return ((mask[token / 32] >> (token % 32U)) & 1U) != 0;
}

TokenId DrawAllowed(DrawBuffers buffers, const SampleRow& row, std::span<const uint32_t> mask,
                    int vocab_size) {
  for (const TokenId token : BansUnder(mask, row, vocab_size)) buffers.scores[token] = kBanned;
  const int count = PackAllowed(mask, buffers.scores.data());
  buffers.scores = buffers.scores.first(RoundUp(count, kRunTokens));
  std::ranges::fill(buffers.scores.subspan(count), kBanned);
  return TokenAtPacked(mask, Draw(buffers, row.rules, UniformFor(row)));
}

// `logits` are finite, and `likeliest` is the first of their largest. An empty mask allows all.
TokenId Choose(std::span<const float> logits, TokenId likeliest, const SampleRow& row,
               std::span<const uint32_t> mask, std::span<const TokenId> pool_tokens,
               std::span<float> scratch) {
  const bool adjusted =
      row.rules.has_penalties() || !row.logit_bias.empty() || !row.banned_tokens.empty();
  if (!adjusted && row.rules.temperature < kMinTemperature &&
      (mask.empty() || Allows(mask, likeliest))) {
    return likeliest;
  }

  const DrawBuffers buffers = CarveBuffers(scratch, logits.size());
  const std::span<float> scores = buffers.scores;
  std::ranges::copy(logits, scores.begin());
  std::ranges::fill(scores.subspan(logits.size()), kBanned);
  for (const auto [token, bias] : row.logit_bias) {
    scores[token] = Saturate(double{scores[token]} + bias);
  }
  if (row.rules.has_penalties()) Penalize(row, pool_tokens, buffers.weights, scores);
  if (!mask.empty()) return DrawAllowed(buffers, row, mask, static_cast<int>(logits.size()));
  for (const TokenId token : row.banned_tokens) scores[token] = kBanned;
  if (std::ranges::all_of(scores, [](float score) { return score == kBanned; })) return likeliest;
  return Draw(buffers, row.rules, UniformFor(row));
}

// In the order that Score sums in: each rank's slices, and then the ranks.
LogitSummary Summarize(std::span<const float> logits, const Matrix& head, int num_top) {
  LogitSummary whole(num_top);
  for (int rank = 0; rank < CeilDiv(VocabSizeOf(head), head.rows); ++rank) {
    const auto [first, count] = TokensOfRank(head, rank);
    LogitSummary share(num_top);
    for (int i = 0; i < count; i += kSliceTokens) {
      share.Add(first + i, logits.subspan(first + i, std::min(kSliceTokens, count - i)));
    }
    whole.Merge(share);
  }
  return whole;
}

void ComputeLogits(Workspace& workspace, Exchange& exchange, FloatTensor x, const Matrix& head,
                   FloatTensor logits) {
  const Peers& peers = exchange.peers();
  if (peers.alone()) {
    MatMul(workspace, x, head, /*bias=*/{}, logits, /*is_head=*/true);
    return;
  }
  const size_t count = static_cast<size_t>(x.rows) * head.rows;
  MatMul(workspace, x, head, /*bias=*/{}, {peers.OwnPart<float>(count).data(), x.rows, head.rows},
         /*is_head=*/true);
  const std::span<const float> parts = exchange.Gather<float>(count);
  workspace.ForEachRow(x.rows, logits.cols, [&](int row) {
    for (int rank = 0; rank < peers.num_ranks; ++rank) {
      const TokenRange tokens = TokensOfRank(head, rank);
      std::copy_n(RowOf(&parts[rank * count], row, head.rows), tokens.count,
                  RowOf(logits, row) + tokens.first);
    }
  });
}

// Hosts with different instruction sets sum a row in different orders, and could draw differently.
void AdoptFirstRanks(Exchange& exchange, std::span<RowLogprobs> results) {
  std::ranges::copy(results, exchange.peers().OwnPart<RowLogprobs>(results.size()).begin());
  std::ranges::copy(exchange.Gather<RowLogprobs>(results.size()).first(results.size()),
                    results.begin());
}

}  // namespace

void Sample(Workspace& workspace, Exchange& exchange, FloatTensor x, const Matrix& head,
            std::span<const SampleRow> rows, const RowMasks* masks,
            std::span<const TokenId> pool_tokens, std::span<float> tile,
            std::span<RowLogprobs> out) {
  const int vocab_size = VocabSizeOf(head);
  for (int first = 0; first < x.rows; first += kLogitsTileRows) {
    const FloatTensor tiled = {.data = tile.data(),
                               .rows = std::min(kLogitsTileRows, x.rows - first),
                               .cols = RoundUp(vocab_size, kMatrixRowAlignment)};
    ComputeLogits(workspace, exchange, x.Rows(first, tiled.rows), head, tiled);
    // As late as possible. The pool's threads go to sleep meanwhile, and leave their cores free.
    const bool masked = masks != nullptr && masks->AnyOf(first, tiled.rows) && exchange.ok();
    if (masked) masks->await();
    workspace.ParallelFor(tiled.rows, [&](int i, int thread) {
      const std::span<const float> logits(RowOf(tiled, i), vocab_size);
      const SampleRow& row = rows[first + i];
      const auto mask = masked ? masks->Of(first + i) : std::span<const uint32_t>();
      const LogitSummary summary = Summarize(logits, head, std::max(row.num_top, 1));
      const TokenId token = summary.finite() ? Choose(logits, summary.likeliest(), row, mask,
                                                      pool_tokens, workspace.PrivateScratch(thread))
                                             : 0;
      out[first + i] = summary.Logprobs(token, logits[token]);
    });
  }
  if (!exchange.peers().alone()) AdoptFirstRanks(exchange, out.first(x.rows));
}

}  // namespace cistern::cpu
