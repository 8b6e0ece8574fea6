// Paged attention on the tensor cores that every GPU since the A100 has.
//
// In prefill, each warp has its own queries, and they share each tile that is fetched. In decode
// they all have a KV head's group of queries, so the KV is read once, and take its tiles in turn.
#include "kernels/cuda/attention/attention_warp.cuh"
#include "kernels/cuda/device/item_kernel.cuh"
#include "kernels/cuda/device/kv_pool.cuh"

namespace cistern::cuda {
namespace {

// The largest heads' tiles leave enough shared memory for only two warps.
constexpr int DecodeWarps(int head_size) { return head_size > 128 ? 2 : kPortableWarps; }

// In shared memory. Each row's vectors are permuted, so that those of the eight rows that are read
// together fall in different banks. Padding the rows would do that too, but slows the copies.
template <int kHeadSize, int kTileTokens>
struct alignas(128) SwizzledRows {
  static constexpr unsigned kVectors = kHeadSize / kVectorSize;

  // In row first_row + own_row. The first is a multiple of 8, and known to the compiler.
  __device__ uint4* At(unsigned first_row, unsigned own_row, unsigned vector) {
    const unsigned shift = kVectors % 8 == 0 ? own_row % 8 : own_row / 2 % 4;
    return &vectors[first_row + own_row][vector / 8 * 8] + ((vector % 8) ^ shift);
  }

  uint4 vectors[kTileTokens][kVectors];
};

template <int kHeadSize, int kTileTokens>
struct KvTile {
  SwizzledRows<kHeadSize, kTileTokens> keys;
  SwizzledRows<kHeadSize, kTileTokens> values;
};

// One tile is fetched while the other is used. The share is kept here to save registers.
template <int kHeadSize>
struct PrefillMemory {
  std::array<KvTile<kHeadSize, kPortableTileTokens>, 2> tiles;
  BlockShare share;
};

template <typename T, int kHeadSize>
struct DecodeMemory {
  union OfWarp {
    std::array<KvTile<kHeadSize, kBlockSize>, 2> tiles;
    AttentionWarp<T, kHeadSize, kBlockSize>::State result;
  };

  std::array<OfWarp, DecodeWarps(kHeadSize)> warps;
  BlockShare share;
};

// Where the keys of each of a tile's blocks are.
template <typename T, int kTileTokens>
using TileSource = std::array<const T*, kTileTokens / kBlockSize>;

// The compiler moves no load past a copy or a barrier, so kernels ask for this well ahead.
template <typename T, int kTileTokens>
__device__ TileSource<T, kTileTokens> Locate(const KvLayer& kv, const BlockShare& share,
                                             int first) {
  TileSource<T, kTileTokens> source{};
  if (first >= share.kv_end) return source;
#pragma unroll
  for (int block = 0; block < std::ssize(source); ++block) {
    const int start = first + (block * kBlockSize);
    source[block] =
        KeyOf<T>(kv, share.item.block_table, start < share.kv_end ? start : first, share.kv_head);
  }
  return source;
}

// Positions after the first `num_tokens` may never have been written, so they are zeros and are not
// read.
template <int kThreads, typename T, int kHeadSize, int kTileTokens>
__device__ void StartFetch(const TileSource<T, kTileTokens>& source, int num_tokens,
                           KvTile<kHeadSize, kTileTokens>& tile) {
  constexpr int kVectorsPerHead = kHeadSize / kVectorSize;
  constexpr int kVectorsPerBlock = kBlockSize * kVectorsPerHead;
  constexpr int kUnrolled = kHeadSize > 128 ? 1 : 8;  // The largest heads leave few registers.
  if (num_tokens <= 0) return;
  const int thread = static_cast<int>(threadIdx.x % kThreads);
#pragma unroll
  for (int block = 0; block < std::ssize(source); ++block) {
    const int block_start = block * kBlockSize;
    const int num_wanted = num_tokens - block_start;
#pragma unroll kUnrolled
    for (int round = 0; round < CeilDiv(kVectorsPerBlock, kThreads); ++round) {
      const int vector = (round * kThreads) + thread;
      if (kVectorsPerBlock % kThreads != 0 && vector >= kVectorsPerBlock) break;
      const int token = vector / kVectorsPerHead;
      const int in_head = vector % kVectorsPerHead;
      const T* key = source[block] + (vector * kVectorSize);
      StartCopy(key, tile.keys.At(block_start, token, in_head), token < num_wanted);
      StartCopy(ValueBeside(key, kHeadSize), tile.values.At(block_start, token, in_head),
                token < num_wanted);
    }
  }
}

template <typename T, int kHeadSize, int kTileTokens>
__device__ void AddTile(KvTile<kHeadSize, kTileTokens>& tile, int first,
                        AttentionWarp<T, kHeadSize, kTileTokens>& warp) {
  std::array<Sums, kTileTokens / 8> scores{};
#pragma unroll
  for (int i = 0; i < kHeadSize / 16; ++i) {
#pragma unroll
    for (int token = 0; token < kTileTokens; token += 16) {
      const FourTiles keys = LoadTiles(
          tile.keys.At(token, (Lane() % 8) + (Lane() / 16 * 8), (2 * i) + (Lane() / 8 % 2)));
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
          LoadTransposedTiles(tile.values.At(token, Lane() % 16, i + (Lane() / 16)));
      MultiplyAdd<T>(weights[token / 16], values[0], values[1], warp.output[i]);
      MultiplyAdd<T>(weights[token / 16], values[2], values[3], warp.output[i + 1]);
    }
  }
}

// A sequence's later items take longer, so they start first.
template <typename T, int kHeadSize>
__global__ __launch_bounds__(kPortableWarps* kWarpSize, kHeadSize > 128 ? 1 : 3) void AttendPrefill(
    const AttentionArgs args, const AttentionItem* items) {
  constexpr int kTokens = kPortableTileTokens;
  auto& [tiles, share] = SharedAs<PrefillMemory<kHeadSize>>();
  if (Thread() == 0) {
    share = BlockShare(args, items[gridDim.y - 1 - blockIdx.y], kPortableWarps * kQueriesPerWarp,
                       kTokens);
  }
  __syncthreads();
  if (share.num_queries() <= 0) return;
  AwaitEarlierKernels();

  const auto start_fetch = [&](int first) {
    StartFetch<kPortableWarps * kWarpSize, T, kHeadSize, kTokens>(
        Locate<T, kTokens>(args.kv, share, first), share.kv_end - first,
        tiles[first / kTokens % 2]);
  };
  start_fetch(share.kv_begin);
  AttentionWarp<T, kHeadSize, kTokens> warp(args, share);
  for (int first = share.kv_begin; first < share.kv_end; first += kTokens) {
    FinishCopies();
    __syncthreads();  // This tile is whole, and nobody still reads the other.
    start_fetch(first + kTokens);
    AddTile(tiles[first / kTokens % 2], first, warp);
  }
  warp.StoreResults();
}

// A tile is one block of the pool.
template <typename T, int kHeadSize>
__global__ __launch_bounds__(DecodeWarps(kHeadSize) * kWarpSize,
                             kHeadSize > 128 ? 1
                                             : 3) void AttendDecode(const AttentionArgs args,
                                                                    const AttentionItem* items) {
  constexpr int kStride = DecodeWarps(kHeadSize) * kBlockSize;
  auto& [warps, share] = SharedAs<DecodeMemory<T, kHeadSize>>();
  if (Thread() == 0) share = BlockShare(args, items[blockIdx.y], kQueriesPerWarp, kBlockSize);
  __syncthreads();
  if (share.num_queries() <= 0) return;

  auto& tiles = warps[Warp()].tiles;
  const auto locate = [&](int first) { return Locate<T, kBlockSize>(args.kv, share, first); };
  const auto start_fetch = [&](const TileSource<T, kBlockSize>& source, int first) {
    StartFetch<kWarpSize, T, kHeadSize, kBlockSize>(source, share.kv_end - first,
                                                    tiles[first / kStride % 2]);
    EndCopyGroup();
  };
  const int own_begin = share.kv_begin + (Warp() * kBlockSize);
  const std::array first_sources = {locate(own_begin), locate(own_begin + kStride)};
  AwaitEarlierKernels();
  start_fetch(first_sources[0], own_begin);
  start_fetch(first_sources[1], own_begin + kStride);
  AttentionWarp<T, kHeadSize, kBlockSize> warp(args, share);
  for (int first = own_begin; first < share.kv_end; first += kStride) {
    const TileSource<T, kBlockSize> later = locate(first + (2 * kStride));
    AwaitCopyGroups<1>();
    __syncwarp();
    AddTile(tiles[first / kStride % 2], first, warp);
    __syncwarp();
    start_fetch(later, first + (2 * kStride));
  }

  if (Warp() > 0) warp.Save(warps[Warp()].result);
  __syncthreads();
  if (Warp() > 0) return;
#pragma unroll 1
  for (int other = 1; other < std::ssize(warps); ++other) warp.Absorb(warps[other].result);
  warp.StoreResults();
}

struct Kernels {
  ItemKernel decode;
  ItemKernel prefill;
};

template <int kHeadSize>
Kernels KernelsFor(DType dtype) {
  Kernels kernels;
  With16BitType(dtype, [&]<typename T>(T) {
    kernels = {{AttendDecode<T, kHeadSize>, kQueriesPerWarp, DecodeWarps(kHeadSize) * kWarpSize,
                sizeof(DecodeMemory<T, kHeadSize>)},
               {AttendPrefill<T, kHeadSize>, kPortableWarps * kQueriesPerWarp,
                kPortableWarps * kWarpSize, sizeof(PrefillMemory<kHeadSize>)}};
  });
  return kernels;
}

Kernels KernelsFor(DType dtype, int head_size) {
  if (head_size == 64) return KernelsFor<64>(dtype);
  if (head_size == 96) return KernelsFor<96>(dtype);
  if (head_size == 128) return KernelsFor<128>(dtype);
  return KernelsFor<256>(dtype);
}

}  // namespace

cudaError_t PreparePortableAttention(DType dtype) {
  for (const int head_size : {64, 96, 128, 256}) {
    const auto [decode, prefill] = KernelsFor(dtype, head_size);
    for (const cudaError_t error : {decode.Prepare(), prefill.Prepare()}) {
      if (error != cudaSuccess) return error;
    }
  }
  return cudaSuccess;
}

void PortableDecode(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) {
  KernelsFor(DTypeOf(args.kv.format), args.kv.head_size).decode.Launch(stream, args, list);
}

void PortablePrefill(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) {
  KernelsFor(DTypeOf(args.kv.format), args.kv.head_size).prefill.Launch(stream, args, list);
}

}  // namespace cistern::cuda
