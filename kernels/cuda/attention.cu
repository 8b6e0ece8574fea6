// Paged attention on tensor cores.
//
// An item's queries for one KV head are its rows times the heads of that group, and a block takes
// 16 of them for each of its warps. In prefill, four warps share each tile that is fetched. In
// decode one warp holds the whole group, so the KV is read once, and the GPU is filled by cutting
// contexts into pieces, which a second kernel merges. Tiles before a window are never fetched.
#include <numbers>

#include "kernels/cuda/attention_warp.cuh"
#include "kernels/cuda/kv_pool.cuh"
#include "kernels/cuda/launch.h"

namespace cistern::cuda {
namespace {

constexpr int kPrefillWarps = 4;
constexpr int kMergeWarps = 4;

// One is fetched while the other is used.
template <typename T, int kHeadSize>
using TwoTiles = std::array<KvTile<T, kHeadSize>, 2>;

// A piece's result for one head: the undivided output, the largest score and the sum of weights.
__device__ float* PartialOf(const AttentionArgs& args, ptrdiff_t partial, int head) {
  return args.partials + (((partial * args.num_heads()) + head) * (args.kv.head_size + 4));
}

// Positions from `end` on may never have been written, so they are zeros and are not read.
template <int kThreads, typename T, int kHeadSize>
__device__ void StartFetch(const KvLayer& kv, const BlockId* block_table, int kv_head, int first,
                           int end, KvTile<T, kHeadSize>& tile) {
  constexpr int kVectorsPerHead = kHeadSize / kVectorSize;
  constexpr int kVectorsPerBlock = kBlockSize * kVectorsPerHead;
  constexpr int kUnrolled = kHeadSize > 128 ? 1 : 8;  // The largest heads leave few registers.

  // The compiler moves no load past a copy, so the table is read first and its loads overlap.
  std::array<const T*, kKvTileTokens / kBlockSize> own_keys{};
#pragma unroll
  for (int block = 0; block < std::ssize(own_keys); ++block) {
    const int start = first + (block * kBlockSize);
    own_keys[block] =
        KeyOf<T>(kv, block_table, start < end ? start : first, kv_head) + (Thread() * kVectorSize);
  }
#pragma unroll
  for (int block = 0; block < std::ssize(own_keys); ++block) {
    const int block_start = block * kBlockSize;
    const int num_wanted = end - first - block_start;
#pragma unroll kUnrolled
    for (int round = 0; round < CeilDiv(kVectorsPerBlock, kThreads); ++round) {
      const int vector = (round * kThreads) + Thread();
      if (kVectorsPerBlock % kThreads != 0 && vector >= kVectorsPerBlock) break;
      const int token = vector / kVectorsPerHead;
      const int col = vector % kVectorsPerHead * kVectorSize;
      const T* key = own_keys[block] + (round * kThreads * kVectorSize);
      StartCopy(key, &tile.keys[block_start + token][col], token < num_wanted);
      StartCopy(ValueBeside(key, kHeadSize), &tile.values[block_start + token][col],
                token < num_wanted);
    }
  }
}

// What one side of a lane works on.
struct Query {
  bool exists = false;
  int row_in_item = 0;
  int head = 0;
};

template <typename T, int kHeadSize, bool kByDistance>
__device__ void StoreResult(const AttentionArgs& args, const AttentionItem& item,
                            const Query& query, int side,
                            const AttentionWarp<T, kHeadSize, kByDistance>& warp) {
  const float weight_sum = warp.WeightSum(side);
  if (!query.exists) return;
  if (item.partial >= 0) {
    float* partial = PartialOf(args, item.partial, query.head);
#pragma unroll
    for (int tile = 0; tile < kHeadSize / 8; ++tile) {
      *reinterpret_cast<float2*>(partial + (8 * tile) + FirstColumn()) = warp.output(side, tile);
    }
    if (FirstColumn() == 0) {
      *reinterpret_cast<float2*>(partial + kHeadSize) = {warp.max_score(side), weight_sum};
    }
    return;
  }
  T* out = RowOf<T>(args.out, item.first_row + query.row_in_item) + (query.head * kHeadSize);
  const float factor = 1 / weight_sum;
#pragma unroll
  for (int tile = 0; tile < kHeadSize / 8; ++tile) {
    const float2 pair = warp.output(side, tile);
    *reinterpret_cast<uint32_t*>(out + (8 * tile) + FirstColumn()) =
        Pack<T>(pair.x * factor, pair.y * factor);
  }
}

// BlockX() counts KV heads and then shares of their queries. Windows and slopes cost registers that
// would leave room for fewer blocks, so only the kernels that are `kByDistance` have them.
template <typename T, int kHeadSize, int kWarps, bool kByDistance>
__device__ void Attend(const AttentionArgs& args, const AttentionItem item) {
  // NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): it is the block's own.
  extern __shared__ uint4 shared_memory[];
  auto& tiles = *reinterpret_cast<TwoTiles<T, kHeadSize>*>(shared_memory);

  const int group_size = args.group_size();
  const int kv_head = BlockX() % args.kv.num_kv_heads;
  const int first_query = BlockX() / args.kv.num_kv_heads * kWarps * kQueriesPerWarp;
  const int end_query = min(first_query + (kWarps * kQueriesPerWarp), item.num_rows * group_size);
  if (first_query >= end_query) return;
  const AttentionRules& rules = args.rules;
  const int first_visible = rules.FirstVisible(item.position + (first_query / group_size));
  const int kv_begin = kByDistance
                           ? max(item.kv_begin, first_visible / kKvTileTokens * kKvTileTokens)
                           : item.kv_begin;
  const int kv_end = min(item.kv_end, item.position + CeilDiv(end_query, group_size));
  const auto start_fetch = [&](int first) {
    StartFetch<kWarps * kWarpSize>(args.kv, item.block_table, kv_head, first, kv_end,
                                   tiles[first / kKvTileTokens % 2]);
  };
  const auto query_on = [&](int side) {
    const int index = first_query + (Warp() * kQueriesPerWarp) + QueryOnSide(side);
    return Query{index < end_query, index / group_size,
                 (kv_head * group_size) + (index % group_size)};
  };
  if (!kByDistance || kv_begin < kv_end) start_fetch(kv_begin);

  constexpr float kLog2E = std::numbers::log2e_v<float>;
  __shared__ float slopes[kWarps][kQueriesPerWarp];  // Registers are too scarce for them.
  AttentionWarp<T, kHeadSize, kByDistance> warp;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Query query = query_on(side);
    const T* row = RowOf<T>(args.qkv, item.first_row + query.row_in_item);
    warp.SetQuery(side, query.exists ? row + (query.head * kHeadSize) : nullptr,
                  item.position + query.row_in_item);
    if (kByDistance && FirstColumn() == 0) {
      slopes[Warp()][QueryOnSide(side)] =
          rules.slopes.empty() ? 0 : rules.slopes[query.head] * kLog2E;
    }
  }
  for (int first = kv_begin; first < kv_end; first += kKvTileTokens) {
    FinishCopies();
    __syncthreads();  // This tile is whole, and nobody still reads the other.
    if (first + kKvTileTokens < kv_end) start_fetch(first + kKvTileTokens);
    warp.Add(tiles[first / kKvTileTokens % 2], first,
             {rules.scale * kLog2E, rules.window, slopes[Warp()]});
  }
  StoreResult(args, item, query_on(0), 0, warp);
  StoreResult(args, item, query_on(1), 1, warp);
}

// Shared memory limits how many blocks run at once, so ptxas is told not to save registers.
template <typename T, int kHeadSize, bool kByDistance>
__global__ __launch_bounds__(kWarpSize, 1) void AttendDecode(const AttentionArgs args) {
  Attend<T, kHeadSize, 1, kByDistance>(args, args.plan.decode[blockIdx.y]);
}

// A sequence's later items take longer, so they start first. Left to itself, ptxas would spill
// to fit one more block of some kernels that are `kByDistance`.
template <typename T, int kHeadSize, bool kByDistance>
__global__ __launch_bounds__(kPrefillWarps* kWarpSize,
                             kByDistance ? 1 : 0) void AttendPrefill(const AttentionArgs args) {
  Attend<T, kHeadSize, kPrefillWarps, kByDistance>(args,
                                                   args.plan.prefill[gridDim.y - 1 - blockIdx.y]);
}

// Finishes the rows that no item did: those in pieces, and padding. A warp takes one head of a row,
// and a lane one vector of it.
template <typename T>
__global__ void MergeSplits(const AttentionArgs args) {
  const int head = (BlockY() * kMergeWarps) + Warp();
  const int size = args.kv.head_size;
  const int col = Lane() * kVectorSize;
  if (head >= args.num_heads()) return;
  const RowPlace& place = args.plan.places[BlockX()];
  const int num_partials = place.num_partials;
  T* out = RowOf<T>(args.out, BlockX()) + (head * size);
  if (num_partials == 0) {
    if (col < size && place.block_table == nullptr) Store(Vector{}, out + col);
    return;
  }

  const int first = place.first_partial;
  float max_score = -kInfinity;
  for (int i = Lane(); i < num_partials; i += kWarpSize) {
    max_score = fmaxf(max_score, PartialOf(args, first + i, head)[size]);
  }
  max_score = WarpReduce(max_score, Larger());
  if (col >= size) return;

  Vector output{};
  float weight_sum = 0;
#pragma unroll 4
  for (int i = 0; i < num_partials; ++i) {
    const float* partial = PartialOf(args, first + i, head);
    const float shrink = exp2f(partial[size] - max_score);
    weight_sum = fmaf(partial[size + 1], shrink, weight_sum);
    output = Map([shrink](float sum, float term) { return fmaf(term, shrink, sum); }, output,
                 Load(partial + col));
  }
  Store(Map([factor = 1 / weight_sum](float sum) { return sum * factor; }, output), out + col);
}

struct AttentionKernels {
  void (*decode)(AttentionArgs) = nullptr;
  void (*prefill)(AttentionArgs) = nullptr;
  void (*merge)(AttentionArgs) = nullptr;
  int shared_bytes = 0;
};

template <typename T, int kHeadSize, bool kByDistance>
AttentionKernels Kernels() {
  return {AttendDecode<T, kHeadSize, kByDistance>, AttendPrefill<T, kHeadSize, kByDistance>,
          MergeSplits<T>, sizeof(TwoTiles<T, kHeadSize>)};
}

template <int kHeadSize>
AttentionKernels KernelsFor(DType dtype, bool by_distance) {
  AttentionKernels kernels;
  With16BitType(dtype, [&]<typename T>(T) {
    kernels = by_distance ? Kernels<T, kHeadSize, true>() : Kernels<T, kHeadSize, false>();
  });
  return kernels;
}

AttentionKernels KernelsFor(const KvLayer& kv, const AttentionRules& rules) {
  const bool by_distance = rules.window != kWholeContext || !rules.slopes.empty();
  if (kv.head_size == 64) return KernelsFor<64>(kv.dtype, by_distance);
  if (kv.head_size == 96) return KernelsFor<96>(kv.dtype, by_distance);
  if (kv.head_size == 128) return KernelsFor<128>(kv.dtype, by_distance);
  return KernelsFor<256>(kv.dtype, by_distance);
}

dim3 Grid(int x, size_t y) { return {static_cast<unsigned>(x), static_cast<unsigned>(y)}; }

}  // namespace

// Only the largest heads' tiles are over the 48 KiB that any kernel may have.
cudaError_t ReserveAttentionSharedMemory(DType dtype) {
  static_assert(sizeof(TwoTiles<Bf16, 128>) <= 48 * kKiB);
  for (const bool by_distance : {false, true}) {
    const AttentionKernels kernels = KernelsFor<256>(dtype, by_distance);
    for (const auto kernel : {kernels.decode, kernels.prefill}) {
      const cudaError_t error = cudaFuncSetAttribute(
          kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kernels.shared_bytes);
      if (error != cudaSuccess) return error;
    }
  }
  return cudaSuccess;
}

void Attention(cudaStream_t stream, const AttentionArgs& args) {
  const AttentionKernels kernels = KernelsFor(args.kv, args.rules);
  const auto blocks_per_item = [&](int rows, int warps) {
    return args.kv.num_kv_heads * CeilDiv(rows * args.group_size(), warps * kQueriesPerWarp);
  };
  if (!args.plan.prefill.empty()) {
    const dim3 grid = Grid(blocks_per_item(kItemRows, kPrefillWarps), args.plan.prefill.size());
    kernels.prefill<<<grid, kPrefillWarps * kWarpSize, kernels.shared_bytes, stream>>>(args);
  }
  if (!args.plan.decode.empty()) {
    const dim3 grid = Grid(blocks_per_item(1, 1), args.plan.decode.size());
    kernels.decode<<<grid, kWarpSize, kernels.shared_bytes, stream>>>(args);
  }
  const dim3 grid = Grid(args.out.rows, CeilDiv(args.num_heads(), kMergeWarps));
  kernels.merge<<<grid, kMergeWarps * kWarpSize, 0, stream>>>(args);
}

}  // namespace cistern::cuda
