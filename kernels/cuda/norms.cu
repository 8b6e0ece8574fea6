// The norms. BlockX() is the row.
#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {
namespace {

constexpr int kHeadsPerBlock = 4;

__device__ float AddSquares(const Vector& values, float sum) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sum = fmaf(values[i], values[i], sum);
  return sum;
}

__device__ float AddElements(const Vector& values, float sum) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sum += values[i];
  return sum;
}

__device__ Vector Scaled(const Vector& values, float factor, const float* scale) {
  return Map([factor](float value, float each) { return value * factor * each; }, values,
             Load(scale));
}

// Calls body(col) for this thread's vectors of a row. They are the same in every pass, so a thread
// reads only what it has itself written.
template <typename Body>
__device__ void ForOwnColumns(int cols, const Body& body) {
  for (int col = Thread() * kVectorSize; col < cols; col += NumThreads() * kVectorSize) body(col);
}

// The mean over a row, of terms that add(col, sum) adds up.
template <typename Add>
__device__ float RowMean(int cols, const Add& add) {
  float sum = 0;
  ForOwnColumns(cols, [&](int col) { sum = add(col, sum); });
  return BlockReduce(sum, Plus()) / static_cast<float>(cols);
}

template <typename T>
__global__ __launch_bounds__(kMaxThreads) void AddAndNormRows(ResidualDelta update, Tensor residual,
                                                              Norm norm, Tensor out) {
  if (Thread() == 0) Prefetch(norm.scale.data(), norm.scale.size_bytes());
  AwaitEarlierKernelsBeforeProduct();
  const auto delta_at = [&](int col) { return Load(RowOf<T>(update.values, BlockX()) + col); };
  const auto factor_for = [&](const auto& values_at) {
    const auto add = [&](int col, float sum) { return AddSquares(values_at(col), sum); };
    return rsqrtf(RowMean(out.cols, add) + norm.epsilon);
  };
  const bool has_own_norm = !update.norm_scale.empty();
  const float delta_factor = has_own_norm ? factor_for(delta_at) : 1;

  float* row = RowOf<float>(residual, BlockX());
  const auto add_update = [&](int col) {
    Vector values = Load(row + col);
    if (update.values.data == nullptr) return values;
    Vector delta = delta_at(col);
    if (has_own_norm) delta = Scaled(delta, delta_factor, &update.norm_scale[col]);
    values = Map(Plus(), values, delta);
    Store(values, row + col);
    return values;
  };

  T* normed = RowOf<T>(out, BlockX());
  if (norm.kind == NormKind::kRms) {
    const float factor = factor_for(add_update);
    ForOwnColumns(out.cols, [&](int col) {
      Store(Scaled(Load(row + col), factor, &norm.scale[col]), normed + col);
    });
    return;
  }
  const float mean =
      RowMean(out.cols, [&](int col, float sum) { return AddElements(add_update(col), sum); });
  const auto centred_at = [&](int col) {
    return Map([mean](float value) { return value - mean; }, Load(row + col));
  };
  const float factor = factor_for(centred_at);
  ForOwnColumns(out.cols, [&](int col) {
    Store(Map(Plus(), Scaled(centred_at(col), factor, &norm.scale[col]), Load(&norm.shift[col])),
          normed + col);
  });
}

// A warp takes one head, and a lane one vector of it.
template <typename T>
__global__ void NormRowHeads(Tensor qkv, KvLayer kv, const float* scales, float epsilon) {
  AwaitEarlierKernels();
  const int size = kv.head_size;
  const int num_queries = (qkv.cols / size) - (2 * kv.num_kv_heads);
  const int head = (BlockY() * kHeadsPerBlock) + Warp();
  if (head >= num_queries + kv.num_kv_heads) return;
  const int col = Lane() * kVectorSize;
  T* place = RowOf<T>(qkv, BlockX()) + (head * size) + col;
  const Vector values = col < size ? Load(place) : Vector{};
  const float mean = WarpReduce(AddSquares(values, 0), Plus()) / static_cast<float>(size);
  if (col >= size) return;
  Store(Scaled(values, rsqrtf(mean + epsilon), scales + (head < num_queries ? 0 : size) + col),
        place);
}

}  // namespace

void AddAndNorm(cudaStream_t stream, const ResidualDelta& update, Tensor residual, const Norm& norm,
                Tensor out) {
  const int threads = ThreadsFor(out.cols / kVectorSize);
  With16BitType(out.dtype, [&]<typename T>(T) {
    LaunchEarly(stream, {out.rows, threads}, AddAndNormRows<T>, update, residual, norm, out);
  });
}

void NormHeads(cudaStream_t stream, Tensor qkv, const KvLayer& kv, const float* scales,
               float epsilon) {
  const dim3 grid(qkv.rows, CeilDiv((qkv.cols / kv.head_size) - kv.num_kv_heads, kHeadsPerBlock));
  With16BitType(qkv.dtype, [&]<typename T>(T) {
    LaunchEarly(stream, {grid, kHeadsPerBlock * kWarpSize}, NormRowHeads<T>, qkv, kv, scales,
                epsilon);
  });
}

}  // namespace cistern::cuda
