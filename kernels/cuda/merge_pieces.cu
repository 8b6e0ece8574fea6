// Adds up the partial results of the rows whose contexts were cut.
#include "kernels/cuda/attention_warp.cuh"

namespace cistern::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kPiecesAtOnce = 8;  // Their loads overlap.

// A warp takes one head of a row, and a lane one vector of it.
template <typename T>
__global__ void MergeRowPieces(const AttentionArgs args) {
  const int head = (BlockY() * kWarps) + Warp();
  if (head >= args.num_heads()) return;
  const CutRow cut = args.plan.cut_rows[BlockX()];
  if (cut.num_pieces == 0) return;
  const int size = args.kv.head_size;
  const auto partial = [&](int i) {
    return PartialOf(args, cut.first_partial + (i * cut.stride), head);
  };

  float max_score = -kInfinity;
#pragma unroll 4
  for (int i = Lane(); i < cut.num_pieces; i += kWarpSize) {
    max_score = fmaxf(max_score, partial(i)[size]);
  }
  max_score = WarpReduce(max_score, Larger());
  const int col = Lane() * kVectorSize;
  if (col >= size) return;

  Vector output{};
  float weight_sum = 0;
  for (int first = 0; first < cut.num_pieces; first += kPiecesAtOnce) {
    std::array<Vector, kPiecesAtOnce> terms{};
    std::array<float2, kPiecesAtOnce> max_and_sum{};
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      max_and_sum[i].x = -kInfinity;
      if (first + i >= cut.num_pieces) continue;
      terms[i] = Load(partial(first + i) + col);
      max_and_sum[i] = *reinterpret_cast<const float2*>(partial(first + i) + size);
    }
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const float shrink = Exp2(max_and_sum[i].x - max_score);
      weight_sum = fmaf(max_and_sum[i].y, shrink, weight_sum);
      output = Map([shrink](float sum, float term) { return fmaf(term, shrink, sum); }, output,
                   terms[i]);
    }
  }
  Store(Map([factor = 1 / weight_sum](float sum) { return sum * factor; }, output),
        RowOf<T>(args.out, cut.row) + (head * size) + col);
}

}  // namespace

void MergePieces(cudaStream_t stream, const AttentionArgs& args) {
  const dim3 grid(args.plan.cut_rows.size(), CeilDiv(args.num_heads(), kWarps));
  With16BitType(args.kv.dtype, [&]<typename T>(T) {
    MergeRowPieces<T><<<grid, kWarps * kWarpSize, 0, stream>>>(args);
  });
}

}  // namespace cistern::cuda
