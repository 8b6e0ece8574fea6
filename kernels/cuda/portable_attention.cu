// Paged attention on the tensor cores that every GPU since the A100 has.
//
// In prefill, four warps share each tile that is fetched. In decode one warp holds a KV head's
// whole group of queries, so the KV is read once.
#include "kernels/cuda/attention_warp.cuh"
#include "kernels/cuda/kv_pool.cuh"

namespace cistern::cuda {
namespace {

constexpr int kTileTokens = kPortableTileTokens;

// In shared memory. The padding puts the eight rows that are read together in different banks.
template <typename T, int kHeadSize>
struct alignas(16) KvTile {
  T keys[kTileTokens][kHeadSize + kVectorSize];
  T values[kTileTokens][kHeadSize + kVectorSize];
};

template <typename T, int kHeadSize>
struct SharedMemory {
  std::array<KvTile<T, kHeadSize>, 2> tiles;  // One is fetched while the other is used.
  BlockShare share;                           // Registers are too scarce for it.
};

// Positions from `end` on may never have been written, so they are zeros and are not read.
template <int kThreads, typename T, int kHeadSize>
__device__ void StartFetch(const KvLayer& kv, const BlockId* block_table, int kv_head, int first,
                           int end, KvTile<T, kHeadSize>& tile) {
  constexpr int kVectorsPerHead = kHeadSize / kVectorSize;
  constexpr int kVectorsPerBlock = kBlockSize * kVectorsPerHead;
  constexpr int kUnrolled = kHeadSize > 128 ? 1 : 8;  // The largest heads leave few registers.

  // The compiler moves no load past a copy, so the table is read first and its loads overlap.
  std::array<const T*, kTileTokens / kBlockSize> own_keys{};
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

template <typename T, int kHeadSize>
__device__ void AddTile(const KvTile<T, kHeadSize>& tile, int first,
                        AttentionWarp<T, kHeadSize, kTileTokens>& warp) {
  std::array<Sums, kTileTokens / 8> scores{};
#pragma unroll
  for (int i = 0; i < kHeadSize / 16; ++i) {
#pragma unroll
    for (int token = 0; token < kTileTokens; token += 16) {
      const FourTiles keys = LoadTiles(
          &tile.keys[token + (Lane() % 8) + (Lane() / 16 * 8)][(16 * i) + (Lane() / 8 % 2 * 8)]);
      MultiplyAdd<T>(warp.queries[i], keys[0], keys[1], scores[token / 8]);
      MultiplyAdd<T>(warp.queries[i], keys[2], keys[3], scores[(token / 8) + 1]);
    }
  }
  warp.ShrinkOutput(warp.Weigh(scores, first));
  const auto weights = warp.Narrow(scores);
#pragma unroll
  for (int token = 0; token < kTileTokens; token += 16) {
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; i += 2) {
      const FourTiles values =
          LoadTransposedTiles(&tile.values[token + (Lane() % 16)][(8 * i) + (Lane() / 16 * 8)]);
      MultiplyAdd<T>(weights[token / 16], values[0], values[1], warp.output[i]);
      MultiplyAdd<T>(weights[token / 16], values[2], values[3], warp.output[i + 1]);
    }
  }
}

template <typename T, int kHeadSize, int kWarps>
__device__ void Attend(const AttentionArgs& args, const AttentionItem& item) {
  // NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): it is the block's own.
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<SharedMemory<T, kHeadSize>*>(shared_memory);

  const BlockShare share(args, item, kWarps * kQueriesPerWarp, kTileTokens);
  if (share.num_queries() <= 0) return;
  const auto start_fetch = [&](int first) {
    if (first >= share.kv_end) return;
    StartFetch<kWarps * kWarpSize>(args.kv, share.item.block_table, share.kv_head, first,
                                   share.kv_end, shared.tiles[first / kTileTokens % 2]);
  };
  start_fetch(share.kv_begin);
  if (Thread() == 0) shared.share = share;
  __syncthreads();
  AttentionWarp<T, kHeadSize, kTileTokens> warp(args, shared.share);
  for (int first = share.kv_begin; first < share.kv_end; first += kTileTokens) {
    FinishCopies();
    __syncthreads();  // This tile is whole, and nobody still reads the other.
    start_fetch(first + kTileTokens);
    AddTile(shared.tiles[first / kTileTokens % 2], first, warp);
  }
  warp.StoreResults();
}

// Shared memory limits how many blocks run at once, so ptxas is told not to save registers.
template <typename T, int kHeadSize>
__global__ __launch_bounds__(kWarpSize, 1) void AttendDecode(const AttentionArgs args,
                                                             const AttentionItem* items) {
  Attend<T, kHeadSize, 1>(args, items[blockIdx.y]);
}

// A sequence's later items take longer, so they start first.
template <typename T, int kHeadSize>
__global__ __launch_bounds__(kPortablePrefillWarps* kWarpSize,
                             kHeadSize > 128 ? 1
                                             : 3) void AttendPrefill(const AttentionArgs args,
                                                                     const AttentionItem* items) {
  Attend<T, kHeadSize, kPortablePrefillWarps>(args, items[gridDim.y - 1 - blockIdx.y]);
}

struct Kernels {
  void (*decode)(AttentionArgs, const AttentionItem*) = nullptr;
  void (*prefill)(AttentionArgs, const AttentionItem*) = nullptr;
  int shared_bytes = 0;
};

template <int kHeadSize>
Kernels KernelsFor(DType dtype) {
  Kernels kernels;
  With16BitType(dtype, [&]<typename T>(T) {
    kernels = {AttendDecode<T, kHeadSize>, AttendPrefill<T, kHeadSize>,
               sizeof(SharedMemory<T, kHeadSize>)};
  });
  return kernels;
}

Kernels KernelsFor(const KvLayer& kv) {
  if (kv.head_size == 64) return KernelsFor<64>(kv.dtype);
  if (kv.head_size == 96) return KernelsFor<96>(kv.dtype);
  if (kv.head_size == 128) return KernelsFor<128>(kv.dtype);
  return KernelsFor<256>(kv.dtype);
}

}  // namespace

// Only the largest heads' tiles are over the 48 KiB that any kernel may have.
cudaError_t PreparePortableAttention(DType dtype) {
  static_assert(sizeof(SharedMemory<Bf16, 128>) <= 48 * kKiB);
  const Kernels kernels = KernelsFor<256>(dtype);
  for (const auto kernel : {kernels.decode, kernels.prefill}) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kernels.shared_bytes);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

void PortableDecode(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) {
  const Kernels kernels = KernelsFor(args.kv);
  kernels.decode<<<list.Grid(args, kQueriesPerWarp), kWarpSize, kernels.shared_bytes, stream>>>(
      args, list.items.data());
}

void PortablePrefill(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) {
  const Kernels kernels = KernelsFor(args.kv);
  const dim3 grid = list.Grid(args, kPortablePrefillWarps * kQueriesPerWarp);
  kernels.prefill<<<grid, kPortablePrefillWarps * kWarpSize, kernels.shared_bytes, stream>>>(
      args, list.items.data());
}

}  // namespace cistern::cuda
