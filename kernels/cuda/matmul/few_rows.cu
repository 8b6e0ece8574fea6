// Products of a few rows, which take as long as the weights take to read.
//
// A block takes 16 outputs, and its warps share out the inputs. Weights go from memory straight to
// the tensor cores: a lane's eight neighbouring numbers stand for columns that are not neighbours
// there, which changes no sum, as the rows are loaded in the same order.
#include "kernels/cuda/device/tensor_cores.cuh"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {
namespace {

constexpr int kOutputs = 16;
constexpr int kRowsPerTile = 8;
constexpr int kInputsPerLoad = 4 * kVectorSize;  // Four lanes have parts of one row.

// Each lane keeps loads under way for kDepth products. On an H100, more or fewer of either is
// slower.
constexpr int kWarps = 8;
constexpr int kDepth = 4;
constexpr int kInputsPerRound = kWarps * kDepth * kInputsPerLoad;

// They are read once, so they would only push the rows out of the L1 cache.
__device__ uint4 LoadWeights(const void* from) {
  uint4 bits;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(__cvta_generic_to_global(from)));
  return bits;
}

// Adds up the warps' sums. A tile of them has a row for each output, and a column for each row.
template <typename T, size_t kTiles>
__device__ void StoreSums(const std::array<Sums, kTiles>& sums, const float* bias, Tensor out) {
  __shared__ float terms[kWarps][kTiles * kRowsPerTile][kOutputs];
#pragma unroll
  for (int i = 0; i < 4 * std::ssize(sums); ++i) {
    terms[Warp()][(i / 4 * kRowsPerTile) + ColOfSum(i % 4)][RowOfSum(i % 4)] = sums[i / 4][i % 4];
  }
  __syncthreads();
  static_assert(kMaxFewRows * kOutputs <= kWarps * kWarpSize);
  const int row = Thread() / kOutputs;
  if (row >= out.rows) return;
  float sum = 0;
#pragma unroll
  for (const auto& of_warp : terms) sum += of_warp[row][Thread() % kOutputs];
  StoreOutput<T>(sum, bias, row, (BlockX() * kOutputs) + (Thread() % kOutputs), out);
}

template <typename T, int kTiles>
__global__ __launch_bounds__(kWarps* kWarpSize, 2) void MultiplyFewRows(Tensor x, Tensor weight,
                                                                        const float* bias,
                                                                        Tensor out) {
  const int own_first = (Warp() * kDepth * kInputsPerLoad) + (Lane() % 4 * kVectorSize);
  const T* top = RowOf<T>(weight, (BlockX() * kOutputs) + (Lane() / 4));
  const T* bottom = top + (ptrdiff_t{kOutputs / 2} * weight.cols);

  std::array<std::array<uint4, 2>, kDepth> weights;
  std::array<std::array<uint4, kTiles>, kDepth> rows;
  const auto load_weights = [&](int round, int slot) {
    const int input = round + own_first + (slot * kInputsPerLoad);
    weights[slot] = {};
    if (input < x.cols) weights[slot] = {LoadWeights(top + input), LoadWeights(bottom + input)};
  };
  const auto load_rows = [&](int round, int slot) {
    const int input = round + own_first + (slot * kInputsPerLoad);
    rows[slot] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = (tile * kRowsPerTile) + (Lane() / 4);
      if (input >= x.cols || row >= x.rows) continue;
      rows[slot][tile] = *reinterpret_cast<const uint4*>(RowOf<T>(x, row) + input);
    }
  };
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) load_weights(0, slot);
  AwaitEarlierKernels();
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) load_rows(0, slot);

  std::array<Sums, kTiles> sums{};
#pragma unroll 1
  for (int round = 0; round < x.cols; round += kInputsPerRound) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const auto [a, b] = weights[slot];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 row = rows[slot][tile];
        MultiplyAdd<T>({a.x, b.x, a.y, b.y}, row.x, row.y, sums[tile]);
        MultiplyAdd<T>({a.z, b.z, a.w, b.w}, row.z, row.w, sums[tile]);
      }
      load_weights(round + kInputsPerRound, slot);
      load_rows(round + kInputsPerRound, slot);
    }
  }
  StoreSums<T>(sums, bias, out);
}

}  // namespace

void MatMulOfFewRows(cudaStream_t stream, Tensor x, Tensor weight, const float* bias, Tensor out) {
  With16BitType(x.dtype, [&]<typename T>(T) {
    const auto kernel = x.rows <= kRowsPerTile ? MultiplyFewRows<T, 1>
                                               : MultiplyFewRows<T, kMaxFewRows / kRowsPerTile>;
    LaunchEarly(stream, {CeilDiv(out.cols, kOutputs), kWarps * kWarpSize}, kernel, x, weight, bias,
                out);
  });
}

}  // namespace cistern::cuda
