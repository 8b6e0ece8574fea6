// Paged attention on the tensor cores of an H100 or H200.
//
// A block has three warpgroups. The last one fetches tiles of keys and of values into a ring in
// shared memory, and each of the others takes 64 queries through them. While the tensor cores add
// one tile's values, the warps work out the next tile's softmax.
#include "kernels/cuda/attention/attention_warp.cuh"
#include "kernels/cuda/device/hopper.cuh"
#include "kernels/cuda/device/item_kernel.cuh"
#include "kernels/cuda/device/kv_pool.cuh"

namespace cistern::cuda {
namespace {

constexpr int kTileTokens = kHopperTileTokens;
constexpr int kQueriesPerGroup = kWarpsPerGroup * kQueriesPerWarp;
constexpr int kComputeGroups = kHopperQueries / kQueriesPerGroup;
constexpr int kThreads = (kComputeGroups + 1) * kGroupThreads;

using TilePanel = Panel<kTileTokens>;

// The block's tile t has its keys in part 2t and its values in part 2t + 1.
template <int kHeadSize>
struct TileRing : Ring<TilePanel[kHeadSize / TilePanel::kCols], 6> {
  // Waits for the part, and returns the descriptor of its first panel.
  __device__ uint64_t AwaitDescriptor(unsigned part) {
    const TilePanel* panels = this->BeginReading(part);
    ShowToTensorCores();
    return panels->Descriptor();
  }

  // What to add to that descriptor for the operand that starts at this token and element.
  static constexpr int Offset(int token, int col) {
    return TilePanel::Offset((col / TilePanel::kCols * kTileTokens) + token,
                             col % TilePanel::kCols);
  }

  BlockShare share;  // Kept here to save registers.
};

// Each warp copies whole blocks of the pool. Positions from the end on may never have been written,
// so they are zeros and are not read.
template <typename T, int kHeadSize>
__device__ void Fetch(const KvLayer& kv, const BlockShare& share, TileRing<kHeadSize>& ring) {
  constexpr int kVectorsPerHead = kHeadSize / kVectorSize;
  constexpr int kTokensPerWarp = kTileTokens / kWarpsPerGroup;
  constexpr int kTokensPerRound = kWarpSize / kVectorsPerHead;
  const int own_token = (Warp() % kWarpsPerGroup * kTokensPerWarp) + (Lane() / kVectorsPerHead);
  const int vector = Lane() % kVectorsPerHead;

  unsigned part = 0;
  for (int first = share.kv_begin; first < share.kv_end; first += kTileTokens) {
    const int num_wanted = share.kv_end - first - own_token;
    std::array<const T*, kTokensPerWarp / kBlockSize> sources{};
#pragma unroll
    for (int block = 0; block < std::ssize(sources); ++block) {
      const int position =
          first + (block * kBlockSize < num_wanted ? own_token + (block * kBlockSize) : 0);
      sources[block] =
          KeyOf<T>(kv, share.item.block_table, position, share.kv_head) + (vector * kVectorSize);
    }
#pragma unroll 1
    for (const unsigned end = part + 2; part != end; ++part) {
      TilePanel& panel = ring.BeginWriting(part)[vector / TilePanel::kVectors];
#pragma unroll
      for (int token = 0; token < kTokensPerWarp; token += kTokensPerRound) {
        StartCopy(sources[token / kBlockSize] + (token % kBlockSize * kHeadSize),
                  panel.VectorAt(own_token + (token % 8), vector % TilePanel::kVectors) +
                      TilePanel::Offset(token / 8 * 8, 0),
                  token < num_wanted);
      }
      ring.Filled(part).ArriveAfterCopies();
      for (const T*& source : sources) source = ValueBeside(source, kHeadSize);
    }
  }
  FinishCopies();
}

template <typename T, int kHeadSize>
__device__ void Compute(const AttentionArgs& args, const BlockShare& share,
                        TileRing<kHeadSize>& ring) {
  using Warp = AttentionWarp<T, kHeadSize, kTileTokens>;
  Warp warp(args, share);
  typename Warp::Scores scores{};
  typename Warp::Weights weights;

  const auto start_scores = [&](unsigned tile) {
    const uint64_t keys = ring.AwaitDescriptor(2 * tile);
    Pin(scores);
    OpenBatch();
#pragma unroll
    for (int col = 0; col < kHeadSize; col += 16) {
#pragma unroll
      for (int token = 0; token < kTileTokens; token += 64) {
        StartProduct<T, Inner::kAlongRows>(warp.queries[col / 16], keys + ring.Offset(token, col),
                                           /*add=*/col > 0, &scores[token / 8]);
      }
    }
    CloseBatch();
  };
  const auto start_adding_values = [&](unsigned tile) {
    const uint64_t values = ring.AwaitDescriptor((2 * tile) + 1);
    Pin(weights);
    Pin(warp.output);
    OpenBatch();
#pragma unroll
    for (int token = 0; token < kTileTokens; token += 16) {
#pragma unroll
      for (int col = 0; col < kHeadSize; col += 64) {
        StartProduct<T, Inner::kDownColumns>(weights[token / 16], values + ring.Offset(token, col),
                                             /*add=*/true, &warp.output[col / 8]);
      }
    }
    CloseBatch();
  };
  const auto weigh = [&](unsigned tile) {
    Pin(scores);
    ring.EndReading(2 * tile);
    return warp.Weigh(scores, share.kv_begin + static_cast<int>(tile * kTileTokens));
  };
  const auto finish_adding_values = [&](unsigned tile) {
    AwaitBatches<0>();
    Pin(warp.output);
    ring.EndReading((2 * tile) + 1);
  };

  if (share.kv_begin < share.kv_end) {
    const unsigned last = (share.kv_end - share.kv_begin - 1) / kTileTokens;
    Pin(warp.queries);
    start_scores(0);
    AwaitBatches<0>();
    weigh(0);
    weights = Warp::Narrow(scores);
    for (unsigned tile = 0; tile < last; ++tile) {
      start_scores(tile + 1);
      start_adding_values(tile);
      AwaitBatches<1>();
      const typename Warp::Shrink shrink = weigh(tile + 1);
      Pin(scores);
      finish_adding_values(tile);
      warp.ShrinkOutput(shrink);
      weights = Warp::Narrow(scores);
    }
    start_adding_values(last);
    finish_adding_values(last);
  }
  warp.StoreResults();
}

// A sequence's later items take longer, so they start first.
template <typename T, int kHeadSize>
__global__ __launch_bounds__(kThreads, 1) void AttendOnHopper(const AttentionArgs args,
                                                              const AttentionItem* items) {
  auto& ring = SharedAs<TileRing<kHeadSize>>();
  const BlockShare share(args, items[gridDim.y - 1 - blockIdx.y], kHopperQueries, kTileTokens);
  if (share.num_queries() <= 0) return;
  const int busy_groups = CeilDiv(share.num_queries(), kQueriesPerGroup);
  if (Thread() == 0) {
    ring.Init(kGroupThreads, busy_groups * kWarpsPerGroup);
    ring.share = share;
  }
  __syncthreads();
  AwaitEarlierKernels();

  const int group = UniformGroup();
  if (group == kComputeGroups) {
    KeepOnlyRegisters<40>();
    Fetch<T>(args.kv, ring.share, ring);
  } else {
    TakeRegisters<232>();
    if (group < busy_groups) Compute<T>(args, ring.share, ring);
  }
}

ItemKernel KernelFor(DType dtype, int head_size) {
  ItemKernel kernel;
  With16BitType(dtype, [&]<typename T>(T) {
    kernel =
        head_size == 64
            ? ItemKernel{AttendOnHopper<T, 64>, kHopperQueries, kThreads, sizeof(TileRing<64>)}
            : ItemKernel{AttendOnHopper<T, 128>, kHopperQueries, kThreads, sizeof(TileRing<128>)};
  });
  return kernel;
}

}  // namespace

cudaError_t PrepareHopperAttention(DType dtype) {
  const cudaError_t error = KernelFor(dtype, 64).Prepare();
  return error != cudaSuccess ? error : KernelFor(dtype, 128).Prepare();
}

void HopperAttention(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) {
  KernelFor(args.qkv.dtype, args.kv.head_size).Launch(stream, args, list);
}

}  // namespace cistern::cuda
