// Brings tiles of keys and values from the pool to shared memory, for the portable kernels.
// `Stored` is the pool's 16-bit type, or std::byte for an 8-bit pool.
#pragma once

#include "kernels/cuda/attention/attention_warp.cuh"
#include "kernels/cuda/device/kv_codes.cuh"

namespace cistern::cuda {

template <typename Stored>
inline constexpr bool kIsCode = std::is_same_v<Stored, std::byte>;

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

// Where the keys of each of a tile's blocks are.
template <typename Stored, int kTileTokens>
using TileSource = std::array<const Stored*, kTileTokens / kBlockSize>;

// The compiler moves no load past a copy or a barrier, so kernels ask for this well ahead.
template <typename Stored, int kTileTokens>
__device__ TileSource<Stored, kTileTokens> Locate(const KvLayer& kv, const BlockShare& share,
                                                  int first) {
  TileSource<Stored, kTileTokens> source{};
  if (first >= share.kv_end) return source;
#pragma unroll
  for (int block = 0; block < std::ssize(source); ++block) {
    const int start = first + (block * kBlockSize);
    const int position = start < share.kv_end ? start : first;
    if constexpr (kIsCode<Stored>) {
      source[block] = CodedPartOf(kv, share.item.block_table, position, share.kv_head);
    } else {
      source[block] = KeyOf<Stored>(kv, share.item.block_table, position, share.kv_head);
    }
  }
  return source;
}

// Positions after the first `num_tokens` may never have been written, so they are zeros and are not
// read.
template <int kThreads, typename Stored, int kHeadSize, int kTileTokens>
__device__ void StartFetch(const TileSource<Stored, kTileTokens>& source, int num_tokens,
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
      const Stored* key = source[block] + (vector * kVectorSize);
      StartCopy(key, tile.keys.At(block_start, token, in_head), token < num_wanted);
      StartCopy(ValueBeside(key, kHeadSize), tile.values.At(block_start, token, in_head),
                token < num_wanted);
    }
  }
}

// Calls body(block, row, chunk, first, second) for each of this thread's chunks of a tile. A chunk
// is 16 codes, counted from the start of its block's part, and `row` is the part's row that has it.
// It widens to the tile's vectors `first` and `second`.
template <int kThreads, int kHeadSize, int kTileTokens, typename Body>
__device__ void ForEachChunk(KvTile<kHeadSize, kTileTokens>& tile, const Body& body) {
  constexpr unsigned kChunksPerRow = kHeadSize / sizeof(uint4);
#pragma unroll
  for (int block = 0; block < kTileTokens / kBlockSize; ++block) {
#pragma unroll 1
    for (unsigned chunk = threadIdx.x % kThreads; chunk < kCodedRows * kChunksPerRow;
         chunk += kThreads) {
      const unsigned row = chunk / kChunksPerRow;
      const unsigned vector = 2 * (chunk % kChunksPerRow);
      auto& rows = row < kBlockSize ? tile.keys : tile.values;
      body(block, row, chunk, rows.At(block * kBlockSize, row % kBlockSize, vector),
           rows.At(block * kBlockSize, row % kBlockSize, vector + 1));
    }
  }
}

// Fetches from an 8-bit pool. A thread copies each of its chunks, and that chunk's scale, to the
// two vectors that the chunk will widen to. So widening needs no more memory, and no barrier.
template <int kThreads, typename Stored, int kHeadSize, int kTileTokens>
  requires kIsCode<Stored>
__device__ void StartFetch(const TileSource<Stored, kTileTokens>& source, int num_tokens,
                           KvTile<kHeadSize, kTileTokens>& tile) {
  if (num_tokens <= 0) return;
  ForEachChunk<kThreads>(
      tile, [&](int block, unsigned row, unsigned chunk, uint4* first, uint4* second) {
        const bool wanted = static_cast<int>(row % kBlockSize) < num_tokens - (block * kBlockSize);
        StartCopy(source[block] + (chunk * sizeof(uint4)), first, wanted);
        StartWordCopy(ScalesOf(source[block], kHeadSize) + row, second, wanted);
      });
}

// Each thread calls it once its own copies into the tile have finished.
template <int kThreads, typename T, int kHeadSize, int kTileTokens>
__device__ void WidenTile(KvFormat format, KvTile<kHeadSize, kTileTokens>& tile) {
  ForEachChunk<kThreads>(tile, [&](int, unsigned, unsigned, uint4* first, uint4* second) {
    const uint4 codes = *first;
    const CodeScale scale = {second->x};
    *first = WidenVector<T>(format, {codes.x, codes.y}, scale);
    *second = WidenVector<T>(format, {codes.z, codes.w}, scale);
  });
}

}  // namespace cistern::cuda
