// The reference attention kernel, which uses no feature that could go wrong on a new GPU or
// compiler. The tensor-core kernels are checked against it at start-up, and it runs in their place
// if they disagree.
#include "kernels/cuda/attention/attention_parts.h"
#include "kernels/cuda/device/kv_codes.cuh"
#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace cistern::cuda {
namespace {

// The vector at `col` of a position's key, and of its value.
template <typename T>
__device__ std::array<Vector, 2> LoadKeyAndValue(const KvLayer& kv, const BlockId* block_table,
                                                 int position, int kv_head, int col) {
  if (!HasCodes(kv.format)) {
    const T* key = KeyOf<T>(kv, block_table, position, kv_head) + col;
    return {Load(key), Load(ValueBeside(key, kv.head_size))};
  }
  const std::byte* part = CodedPartOf(kv, block_table, position, kv_head);
  const auto load_row = [&](int row) {
    const uint2 codes = *reinterpret_cast<const uint2*>(part + (row * kv.head_size) + col);
    return UnpackVector<T>(WidenVector<T>(kv.format, codes, ScalesOf(part, kv.head_size)[row]));
  };
  return {load_row(position % kBlockSize), load_row(kBlockSize + (position % kBlockSize))};
}

// A warp takes head BlockY() of row BlockX() through its context, and a lane one vector of it.
template <typename T>
__global__ void AttendPlainly(const AttentionArgs args) {
  const RowPlace& place = args.plan.places[BlockX()];
  const int size = args.kv.head_size;
  const int col = Lane() * kVectorSize;

  Vector output{};
  if (place.block_table != nullptr) {
    const Vector query =
        col < size ? Load(RowOf<T>(args.qkv, BlockX()) + (BlockY() * size) + col) : Vector{};
    const int kv_head = BlockY() / args.group_size();
    const float slope = args.rules.slopes.empty() ? 0 : args.rules.slopes[BlockY()];
    float max_score = -kInfinity;
    float weight_sum = 0;
    for (int position = args.rules.FirstVisible(place.position); position <= place.position;
         ++position) {
      const auto [key, value] =
          col < size ? LoadKeyAndValue<T>(args.kv, place.block_table, position, kv_head, col)
                     : std::array<Vector, 2>{};
      float dot = 0;
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) dot = fmaf(query[i], key[i], dot);
      const float score = fmaf(static_cast<float>(position - place.position), slope,
                               WarpReduce(dot, Plus()) * args.rules.scale);

      const float new_max = fmaxf(max_score, score);
      const float shrink = __expf(max_score - new_max);
      const float weight = __expf(score - new_max);
      max_score = new_max;
      weight_sum = fmaf(weight_sum, shrink, weight);
      output = Map([=](float sum, float term) { return fmaf(term, weight, sum * shrink); }, output,
                   value);
    }
    output = Map([factor = 1 / weight_sum](float sum) { return sum * factor; }, output);
  }
  if (col < size) Store(output, RowOf<T>(args.out, BlockX()) + (BlockY() * size) + col);
}

}  // namespace

void PlainAttention(cudaStream_t stream, const AttentionArgs& args) {
  const dim3 grid(args.out.rows, args.num_heads());
  With16BitType(args.qkv.dtype,
                [&]<typename T>(T) { AttendPlainly<T><<<grid, kWarpSize, 0, stream>>>(args); });
}

}  // namespace cistern::cuda
