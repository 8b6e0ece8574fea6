// The reference attention kernel, which uses no feature that could go wrong on a new GPU or
// compiler. The tensor-core kernels are checked against it at start-up, and it runs in their place
// if they disagree.
#include "kernels/cuda/attention/attention_parts.h"
#include "kernels/cuda/device/kv_pool.cuh"
#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace cistern::cuda {
namespace {

// A warp takes head BlockY() of row BlockX() through its context, and a lane one vector of it.
template <typename T>
__global__ void AttendPlainly(const AttentionArgs args) {
  const RowPlace& place = args.plan.places[BlockX()];
  const int size = args.kv.head_size;
  const int col = Lane() * kVectorSize;
  const auto load = [&](const T* head) { return col < size ? Load(head + col) : Vector{}; };

  Vector output{};
  if (place.block_table != nullptr) {
    const Vector query = load(RowOf<T>(args.qkv, BlockX()) + (BlockY() * size));
    const int kv_head = BlockY() / args.group_size();
    const float slope = args.rules.slopes.empty() ? 0 : args.rules.slopes[BlockY()];
    float max_score = -kInfinity;
    float weight_sum = 0;
    for (int position = args.rules.FirstVisible(place.position); position <= place.position;
         ++position) {
      const T* key_at = KeyOf<T>(args.kv, place.block_table, position, kv_head);
      const Vector key = load(key_at);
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
      output = Map([=](float sum, float value) { return fmaf(value, weight, sum * shrink); },
                   output, load(ValueBeside(key_at, size)));
    }
    output = Map([factor = 1 / weight_sum](float sum) { return sum * factor; }, output);
  }
  if (col < size) Store(output, RowOf<T>(args.out, BlockX()) + (BlockY() * size) + col);
}

}  // namespace

void PlainAttention(cudaStream_t stream, const AttentionArgs& args) {
  const dim3 grid(args.out.rows, args.num_heads());
  With16BitType(DTypeOf(args.kv.format),
                [&]<typename T>(T) { AttendPlainly<T><<<grid, kWarpSize, 0, stream>>>(args); });
}

}  // namespace cistern::cuda
