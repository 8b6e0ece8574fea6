// What comes before and after an exchange between ranks. BlockX() is the row.
#include "common/model/buffer_sizes.h"
#include "kernels/cuda/device/slices.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/sampling/summary.cuh"

namespace cistern::cuda {
namespace {

static_assert(sizeof(PartialScore) <= kMaxPartialScoreBytes);

__global__ __launch_bounds__(kMaxThreads) void ScoreRowParts(const Logits logits,
                                                             TokenId first_token,
                                                             const ScoreRow* rows,
                                                             PartialScore* out) {
  const ScoreRow row = rows[BlockX()];
  if (row.num_top == kPaddingRequest) return;
  const ScoreRowView own{RowOf<float>(logits.tile, BlockX()), logits.vocab_size};
  const Summary summary = Summarize(own);
  PartialScore& part = out[BlockX()];
  ForTop(own, summary, min(row.num_top, own.vocab_size),
         [&](int i, SortKey key) { part.top[i] = {first_token + TokenOf(key), ScoreOf(key)}; });
  if (Thread() != 0) return;
  for (int i = own.vocab_size; i < row.num_top; ++i) part.top[i] = {0, -kInfinity};
  const bool has_target = TokenRange{first_token, own.vocab_size}.Contains(row.target);
  part.finite = summary.finite;
  part.max_logit = ScoreOf(summary.best);
  part.sum = summary.sum;
  part.target_logit = has_target ? own.scores[row.target - first_token] : 0;
}

// A warp takes a row.
__global__ void MergeRowScores(const PartialScore* parts, int num_ranks, const ScoreRow* rows,
                               RowLogprobs* out) {
  const ScoreRow row = rows[BlockX()];
  if (row.num_top == kPaddingRequest) return;
  const auto part_of = [&](int rank) -> const PartialScore& {
    return parts[(rank * gridDim.x) + BlockX()];
  };
  float max_logit = -kInfinity;
  for (int rank = 0; rank < num_ranks; ++rank)
    max_logit = fmaxf(max_logit, part_of(rank).max_logit);
  Summary summary{.finite = true, .best = SortKeyOf(max_logit, 0)};
  float target_logit = 0;
  for (int rank = 0; rank < num_ranks; ++rank) {
    const PartialScore& part = part_of(rank);
    summary.finite = summary.finite && part.finite;
    summary.sum += part.sum * __expf(part.max_logit - max_logit);
    target_logit += part.target_logit;
  }

  RowLogprobs& result = out[BlockX()];
  SortKey taken = ~SortKey{0};
  for (int i = 0; i < row.num_top; ++i) {
    SortKey best = SortKeyOf(-kInfinity, 0);
    for (int entry = Lane(); entry < num_ranks * row.num_top; entry += kWarpSize) {
      const auto [token, logit] = part_of(entry / row.num_top).top[entry % row.num_top];
      if (SortKeyOf(logit, token) < taken) best = Larger()(best, SortKeyOf(logit, token));
    }
    taken = WarpReduce(best, Larger());
    if (Lane() == 0) result.top[i] = summary.Logprob(TokenOf(taken), ScoreOf(taken));
  }
  if (Lane() != 0) return;
  result.finite = summary.finite;
  result.chosen = summary.Logprob(row.target, target_logit);
}

__global__ void JoinRows(const float* parts, int cols_each, Tensor out) {
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  const ptrdiff_t row = (ptrdiff_t{col / cols_each} * out.rows) + BlockX();
  Store(Load(parts + (row * cols_each) + (col % cols_each)), RowOf<float>(out, BlockX()) + col);
}

template <typename T>
__global__ void SumRows(const T* parts, int num_ranks, Tensor out) {
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  Vector sum{};
  for (ptrdiff_t rank = 0; rank < num_ranks; ++rank) {
    sum = Map(Plus(), sum, Load(parts + (((rank * out.rows) + BlockX()) * out.cols) + col));
  }
  Store(sum, RowOf<T>(out, BlockX()) + col);
}

}  // namespace

void ScorePart(cudaStream_t stream, const Logits& logits, TokenId first_token, const ScoreRow* rows,
               PartialScore* out) {
  ScoreRowParts<<<logits.tile.rows, ThreadsPerRow(logits.vocab_size), 0, stream>>>(
      logits, first_token, rows, out);
}

void MergeScores(cudaStream_t stream, const PartialScore* parts, int num_ranks,
                 const ScoreRow* rows, std::span<RowLogprobs> out) {
  MergeRowScores<<<out.size(), kWarpSize, 0, stream>>>(parts, num_ranks, rows, out.data());
}

void JoinLogits(cudaStream_t stream, const float* parts, int cols_each, Tensor out) {
  JoinRows<<<SlicesOf(out), SliceThreads(out), 0, stream>>>(parts, cols_each, out);
}

void SumParts(cudaStream_t stream, const std::byte* parts, int num_ranks, Tensor out) {
  With16BitType(out.dtype, [&]<typename T>(T) {
    SumRows<<<SlicesOf(out), SliceThreads(out), 0, stream>>>(reinterpret_cast<const T*>(parts),
                                                             num_ranks, out);
  });
}

}  // namespace cistern::cuda
