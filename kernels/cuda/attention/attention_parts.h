// The kernels that attention.cc chooses among.
#pragma once

#include "kernels/cuda/attention/attention.h"

namespace cistern::cuda {

inline constexpr int kQueriesPerWarp = 16;

// Items for one launch.
struct ItemList {
  std::span<const AttentionItem> items;
  int most_rows = 1;  // In one of them.
};

// portable_attention.cu.
inline constexpr int kPortableTileTokens = 32;
inline constexpr int kPortableWarps = 4;
cudaError_t PreparePortableAttention(DType dtype, KvFormat format);
void PortableDecode(cudaStream_t stream, const AttentionArgs& args, const ItemList& list);
void PortablePrefill(cudaStream_t stream, const AttentionArgs& args, const ItemList& list);

// hopper_attention.cu.
inline constexpr int kHopperTileTokens = 128;
inline constexpr int kHopperQueries = 128;
constexpr bool HopperTakes(int head_size) { return head_size == 64 || head_size == 128; }
cudaError_t PrepareHopperAttention(DType dtype);
void HopperAttention(cudaStream_t stream, const AttentionArgs& args, const ItemList& list);

// merge_pieces.cu: finishes the plan's cut rows from their partial results.
void MergePieces(cudaStream_t stream, const AttentionArgs& args);

// plain_attention.cu: the whole op, from the rows' places.
void PlainAttention(cudaStream_t stream, const AttentionArgs& args);

}  // namespace cistern::cuda
