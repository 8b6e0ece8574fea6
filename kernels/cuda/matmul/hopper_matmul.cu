// A product of few rows takes as long as its weights take to read, so this kernel keeps memory
// busy: one thread has the copy engine fill a ring in shared memory, starting before the kernel's
// input is ready, and one warpgroup multiplies what arrives.
//
// A tile is 64 outputs, and a part is a tile's weights for 256 inputs. Each block takes an equal
// run of parts. Where several blocks share a tile, the last to finish adds up their sums, always in
// the same order.
#include <algorithm>

#include "kernels/cuda/device/hopper.cuh"
#include "kernels/cuda/matmul/hopper_matmul.h"
#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {
namespace {

constexpr int kTileOutputs = 64;
constexpr int kPanelCols = Panel<kTileOutputs>::kCols;
constexpr int kPanelsPerPart = 4;
constexpr int kPartInputs = kPanelsPerPart * kPanelCols;
constexpr int kThreads = kGroupThreads + kWarpSize;
constexpr int kMaxBlocks = 256;

template <int kRows>
struct Part {
  Panel<kTileOutputs> weights[kPanelsPerPart];
  Panel<kRows> rows[kPanelsPerPart];  // Past the last row is garbage, whose sums are not stored.
};

// It takes most of a multiprocessor's shared memory, so the next product's block starts where one
// of this product's has ended, and fetches while memory would otherwise be idle.
template <int kRows>
using PartRing = Ring<Part<kRows>, 220 * kKiB / sizeof(Part<kRows>)>;

// Of a tile's outputs, a warp has 16, and a lane two of them for two rows in every eight.
template <int kRows>
using TileSums = std::array<Sums, kRows / 8>;

struct Product {
  __device__ unsigned FirstPartOf(unsigned block) const { return block * num_parts / gridDim.x; }
  __device__ unsigned BlockOf(unsigned part) const {
    return (((part + 1) * gridDim.x) - 1) / num_parts;
  }

  CUtensorMap weight;
  CUtensorMap x;
  const float* bias;
  Tensor out;
  float4* partials;
  unsigned parts_per_tile;
  unsigned num_parts;  // Under 2^24 for any matrix that a GPU holds.
};

// For each shared tile, under the first of its blocks: how many of them have finished each warp's
// outputs. The last sets the count back to zero.
// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): it must start as zeros.
__device__ unsigned num_finished[kMaxBlocks][kWarpsPerGroup];

template <int kRows>
__device__ void Fetch(const Product& product, unsigned begin, unsigned end, PartRing<kRows>& ring) {
  const auto copy = [&](unsigned index, const CUtensorMap& from, unsigned row, auto& panels,
                        CachePolicy policy) {
    const unsigned first = (begin + index) % product.parts_per_tile * kPartInputs;
#pragma unroll
    for (int i = 0; i < kPanelsPerPart; ++i) {
      StartPanelCopy(from, row, first + (i * kPanelCols), policy, panels[i], ring.Filled(index));
    }
  };
  const auto copy_weights = [&](unsigned index) {
    Part<kRows>& part = ring.BeginWriting(index);
    ring.Filled(index).ArriveAndExpect((kTileOutputs + product.out.rows) * kPartInputs * 2);
    copy(index, product.weight, (begin + index) / product.parts_per_tile * kTileOutputs,
         part.weights, CachePolicy::kEvictFirst);
  };
  const auto copy_rows = [&](unsigned index) {
    copy(index, product.x, 0, ring.SlotOf(index).rows, CachePolicy::kNormal);
  };

  const unsigned num_early = min(end - begin, PartRing<kRows>::kSlots);
  for (unsigned index = 0; index < num_early; ++index) copy_weights(index);
  PrefetchMap(product.x);
  AwaitEarlierKernels();
  for (unsigned index = 0; index < end - begin; ++index) {
    if (index >= num_early) copy_weights(index);
    copy_rows(index);
  }
}

template <typename T, int kRows>
__device__ void Multiply(const Part<kRows>& part, TileSums<kRows>& sums) {
  constexpr int kRowsPerProduct = std::min(kRows, 32);
  Pin(sums);
  OpenBatch();
#pragma unroll
  for (int input = 0; input < kPartInputs; input += 16) {
    const int col = input % kPanelCols;
    const auto& weights = part.weights[input / kPanelCols];
    const auto& rows = part.rows[input / kPanelCols];
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerProduct) {
      StartSharedProduct<T, kRowsPerProduct>(weights.Descriptor() + weights.Offset(0, col),
                                             rows.Descriptor() + rows.Offset(row, col),
                                             &sums[row / 8]);
    }
  }
  CloseBatch();
  AwaitBatches<0>();
  Pin(sums);
}

// Returns whether this warp now has the whole tile's sums. No warp waits for another.
template <int kRows>
__device__ bool MergeSums(const Product& product, unsigned tile, TileSums<kRows>& sums) {
  const unsigned first = product.BlockOf(tile * product.parts_per_tile);
  const unsigned last = product.BlockOf(((tile + 1) * product.parts_per_tile) - 1);
  if (first == last) return true;

  // A block can share two tiles: one that it begins, and one that it does not.
  constexpr int kCount = kRows / 8;
  const auto place = [&](unsigned block, int i) {
    const unsigned slot = (2 * block) + (block == first ? 1 : 0);
    return &product.partials[(((slot * kCount) + i) * kGroupThreads) + Thread()];
  };
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (8 * i >= product.out.rows) break;
    StoreInL2(sums[i], place(blockIdx.x, i));
  }
  if (!IsLastWarpToArrive(num_finished[first][Warp()], last - first + 1)) return false;

  sums = {};
  constexpr int kBlocksAtOnce = 3;  // Their loads overlap.
  for (unsigned block = first; block <= last; block += kBlocksAtOnce) {
    std::array<float4, size_t{kBlocksAtOnce} * kCount> terms{};
#pragma unroll
    for (int i = 0; i < std::ssize(terms); ++i) {
      if (block + (i / kCount) > last || 8 * (i % kCount) >= product.out.rows) continue;
      terms[i] = __ldcg(place(block + (i / kCount), i % kCount));
    }
#pragma unroll
    for (int i = 0; i < std::ssize(terms); ++i) {
      Sums& sum = sums[i % kCount];
      sum = {sum[0] + terms[i].x, sum[1] + terms[i].y, sum[2] + terms[i].z, sum[3] + terms[i].w};
    }
  }
  return true;
}

template <typename T, int kRows>
__device__ void Compute(const Product& product, unsigned begin, unsigned end,
                        PartRing<kRows>& ring) {
  AwaitEarlierKernels();
  for (unsigned part = begin; part < end;) {
    const unsigned tile = part / product.parts_per_tile;
    TileSums<kRows> sums{};
    for (; part < min(end, (tile + 1) * product.parts_per_tile); ++part) {
      Multiply<T>(ring.BeginReading(part - begin), sums);
      ring.EndReading(part - begin);
    }
    if (!MergeSums<kRows>(product, tile, sums)) continue;
    const int first_output = static_cast<int>(tile * kTileOutputs) + (Warp() * 16);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      StoreOutput<T>(sums[i / 4][i % 4], product.bias, (i / 4 * 8) + ColOfSum(i % 4),
                     first_output + RowOfSum(i % 4), product.out);
    }
  }
}

template <typename T, int kRows>
__global__ __launch_bounds__(kThreads,
                             1) void MultiplyOnHopper(const __grid_constant__ Product product) {
  auto& ring = SharedAs<PartRing<kRows>>();
  if (Thread() == 0) {
    ring.Init(/*num_writing_threads=*/1, kWarpsPerGroup);
    ShowToTensorCores();
  }
  __syncthreads();
  const unsigned begin = product.FirstPartOf(blockIdx.x);
  const unsigned end = product.FirstPartOf(blockIdx.x + 1);
  if (UniformGroup() == 0) {
    Compute<T, kRows>(product, begin, end, ring);
  } else if (Lane() == 0) {
    Fetch<kRows>(product, begin, end, ring);
  }
}

struct Kernel {
  void (*function)(Product) = nullptr;
  int shared_bytes = 0;
};

template <int kRows = kHopperRowCounts.front()>
Kernel KernelFor(DType dtype, int rows) {
  if constexpr (kRows < kMaxHopperRows) {
    if (rows > kRows) return KernelFor<2 * kRows>(dtype, rows);
  }
  Kernel kernel;
  With16BitType(dtype, [&]<typename T>(T) {
    kernel = {MultiplyOnHopper<T, kRows>, sizeof(PartRing<kRows>)};
  });
  return kernel;
}

// Merging sums takes time, so blocks get whole tiles, or equal shares of one, if that keeps most
// multiprocessors busy.
int NumBlocks(int num_tiles, int parts_per_tile, int num_multiprocessors) {
  const int most = std::min({num_multiprocessors, kMaxBlocks, num_tiles * parts_per_tile});
  const int shares = num_tiles * std::max(1, most / num_tiles);
  const int even = CeilDiv(shares, CeilDiv(shares, most));
  return shares % even == 0 && 10 * even >= 7 * most ? even : most;
}

}  // namespace

cudaError_t HopperMatMul::Prepare(DType dtype) {
  for (const int rows : kHopperRowCounts) {
    const Kernel kernel = KernelFor(dtype, rows);
    const cudaError_t error = AllowSharedBytes(kernel.function, kernel.shared_bytes);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t HopperMatMul::Launch(cudaStream_t stream, Tensor x, Tensor weight, const float* bias,
                                 Tensor out) const {
  // What lies outside a matrix is copied as zeros.
  const auto describe = [this](const Tensor& matrix, unsigned panel_rows, CUtensorMap& map) {
    const std::array<cuuint64_t, 2> size = {static_cast<cuuint64_t>(matrix.cols),
                                            static_cast<cuuint64_t>(matrix.rows)};
    const cuuint64_t row_bytes = size[0] * sizeof(uint16_t);
    const std::array<cuuint32_t, 2> panel = {kPanelCols, panel_rows};
    const std::array<cuuint32_t, 2> steps = {1, 1};
    return encode_tensor_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, size.size(), matrix.data,
                             size.data(), &row_bytes, panel.data(), steps.data(),
                             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  };
  const Kernel kernel = KernelFor(x.dtype, x.rows);
  const int num_tiles = CeilDiv(out.cols, kTileOutputs);
  const int parts_per_tile = CeilDiv(x.cols, kPartInputs);
  Product product = {.bias = bias,
                     .out = out,
                     .partials = reinterpret_cast<float4*>(partials),
                     .parts_per_tile = static_cast<unsigned>(parts_per_tile),
                     .num_parts = static_cast<unsigned>(num_tiles * parts_per_tile)};
  if (!describe(weight, kTileOutputs, product.weight) || !describe(x, x.rows, product.x)) {
    return cudaErrorInvalidValue;
  }
  const int num_blocks = NumBlocks(num_tiles, parts_per_tile, num_multiprocessors);
  LaunchEarly(stream, {num_blocks, kThreads, kernel.shared_bytes}, kernel.function, product);
  return cudaGetLastError();
}

}  // namespace cistern::cuda
