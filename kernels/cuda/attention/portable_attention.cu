// Paged attention on the tensor cores that every GPU since the A100 has.
//
// In prefill, each warp has its own queries, and they share each tile that is fetched. In decode
// they all have a KV head's group of queries, so the KV is read once, and take its tiles in turn.
#include "kernels/cuda/attention/attention_warp.cuh"
#include "kernels/cuda/attention/kv_tiles.cuh"
#include "kernels/cuda/device/item_kernel.cuh"

namespace cistern::cuda {
namespace {

// The largest heads' tiles leave enough shared memory for only two warps.
constexpr int DecodeWarps(int head_size) { return head_size > 128 ? 2 : kPortableWarps; }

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
template <typename T, int kHeadSize, typename Stored>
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
    StartFetch<kPortableWarps * kWarpSize, Stored, kHeadSize, kTokens>(
        Locate<Stored, kTokens>(args.kv, share, first), share.kv_end - first,
        tiles[first / kTokens % 2]);
  };
  start_fetch(share.kv_begin);
  AttentionWarp<T, kHeadSize, kTokens> warp(args, share);
  for (int first = share.kv_begin; first < share.kv_end; first += kTokens) {
    FinishCopies();
    if constexpr (kIsCode<Stored>) {
      WidenTile<kPortableWarps * kWarpSize, T>(args.kv.format, tiles[first / kTokens % 2]);
    }
    __syncthreads();  // This tile is whole, and nobody still reads the other.
    start_fetch(first + kTokens);
    AddTile(tiles[first / kTokens % 2], first, warp);
  }
  warp.StoreResults();
}

// A tile is one block of the pool.
template <typename T, int kHeadSize, typename Stored>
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
  const auto locate = [&](int first) { return Locate<Stored, kBlockSize>(args.kv, share, first); };
  const auto start_fetch = [&](const TileSource<Stored, kBlockSize>& source, int first) {
    StartFetch<kWarpSize, Stored, kHeadSize, kBlockSize>(source, share.kv_end - first,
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
    const TileSource<Stored, kBlockSize> later = locate(first + (2 * kStride));
    AwaitCopyGroups<1>();
    if constexpr (kIsCode<Stored>) {
      WidenTile<kWarpSize, T>(args.kv.format, tiles[first / kStride % 2]);
    }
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

// The two 8-bit formats share their kernels.
template <int kHeadSize>
Kernels KernelsFor(DType dtype, KvFormat format) {
  Kernels kernels;
  With16BitType(dtype, [&]<typename T>(T) {
    const bool codes = HasCodes(format);
    kernels = {
        {codes ? AttendDecode<T, kHeadSize, std::byte> : AttendDecode<T, kHeadSize, T>,
         kQueriesPerWarp, DecodeWarps(kHeadSize) * kWarpSize, sizeof(DecodeMemory<T, kHeadSize>)},
        {codes ? AttendPrefill<T, kHeadSize, std::byte> : AttendPrefill<T, kHeadSize, T>,
         kPortableWarps * kQueriesPerWarp, kPortableWarps * kWarpSize,
         sizeof(PrefillMemory<kHeadSize>)}};
  });
  return kernels;
}

Kernels KernelsFor(DType dtype, KvFormat format, int head_size) {
  if (head_size == 64) return KernelsFor<64>(dtype, format);
  if (head_size == 96) return KernelsFor<96>(dtype, format);
  if (head_size == 128) return KernelsFor<128>(dtype, format);
  return KernelsFor<256>(dtype, format);
}

}  // namespace

cudaError_t PreparePortableAttention(DType dtype, KvFormat format) {
  for (const int head_size : {64, 96, 128, 256}) {
    const auto [decode, prefill] = KernelsFor(dtype, format, head_size);
    for (const cudaError_t error : {decode.Prepare(), prefill.Prepare()}) {
      if (error != cudaSuccess) return error;
    }
  }
  return cudaSuccess;
}

void PortableDecode(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) {
  KernelsFor(args.qkv.dtype, args.kv.format, args.kv.head_size).decode.Launch(stream, args, list);
}

void PortablePrefill(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) {
  KernelsFor(args.qkv.dtype, args.kv.format, args.kv.head_size).prefill.Launch(stream, args, list);
}

}  // namespace cistern::cuda
