// Adds up the partial results of the rows whose contexts were cut.
#include "kernels/cuda/attention/attention_warp.cuh"
#include "kernels/cuda/device/item_kernel.cuh"

namespace cistern::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kColsPerThread = 4;
constexpr int kPiecesAtOnce = 12;  // Their loads overlap.

// BlockX() counts the cut rows, and the threads of each go along all of its heads.
template <typename T>
__global__ __launch_bounds__(kThreads) void MergeRowPieces(const AttentionArgs args) {
  auto& cut = SharedAs<CutRow>();
  if (Thread() == 0) cut = args.plan.cut_rows[BlockX()];
  __syncthreads();
  const int size = args.kv.head_size;
  const int out_col = ((BlockY() * kThreads) + Thread()) * kColsPerThread;
  const int col = out_col % size;
  const int num_pieces = cut.num_pieces;
  const float* partial = PartialOf(args, cut.first_partial, out_col / size);
  const ptrdiff_t stride = PartialOf(args, cut.stride, 0) - args.partials;
  AwaitEarlierKernelsBeforeProduct();
  if (num_pieces == 0 || out_col >= args.out.cols) return;

  float4 output{};
  float max_score = std::numeric_limits<float>::lowest();
  float weight_sum = 0;
#pragma unroll 1
  for (int first = 0; first < num_pieces; first += kPiecesAtOnce) {
    std::array<float4, kPiecesAtOnce> terms{};
    std::array<float2, kPiecesAtOnce> max_and_sum;
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i, partial += stride) {
      max_and_sum[i] = {-kInfinity, 0};
      if (first + i >= num_pieces) continue;
      terms[i] = *reinterpret_cast<const float4*>(partial + col);
      max_and_sum[i] = *reinterpret_cast<const float2*>(partial + size);
    }
    const float old_max = max_score;
#pragma unroll
    for (const float2& piece : max_and_sum) max_score = fmaxf(max_score, piece.x);
    const float shrink = Exp2(old_max - max_score);
    weight_sum *= shrink;
    output = {output.x * shrink, output.y * shrink, output.z * shrink, output.w * shrink};
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const float weight = Exp2(max_and_sum[i].x - max_score);
      weight_sum = fmaf(max_and_sum[i].y, weight, weight_sum);
      output = {fmaf(terms[i].x, weight, output.x), fmaf(terms[i].y, weight, output.y),
                fmaf(terms[i].z, weight, output.z), fmaf(terms[i].w, weight, output.w)};
    }
  }
  const float factor = __fdividef(1, weight_sum);
  *reinterpret_cast<uint2*>(RowOf<T>(args.out, cut.row) + out_col) = {
      Pack<T>(output.x * factor, output.y * factor), Pack<T>(output.z * factor, output.w * factor)};
}

}  // namespace

void MergePieces(cudaStream_t stream, const AttentionArgs& args) {
  const dim3 grid(args.plan.cut_rows.size(), CeilDiv(args.out.cols, kThreads * kColsPerThread));
  With16BitType(args.qkv.dtype, [&]<typename T>(T) {
    LaunchEarly(stream, {grid, kThreads, sizeof(CutRow)}, MergeRowPieces<T>, args);
  });
}

}  // namespace cistern::cuda
