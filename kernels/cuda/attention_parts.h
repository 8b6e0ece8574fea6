// The kernels that attention.cc chooses among.
//
// A kernel's grid has a row for each item. An item's queries for one KV head are its rows times the
// heads of that group, and BlockX() counts KV heads and then shares of their queries.
#pragma once

#include "common/units.h"
#include "kernels/cuda/attention.h"

namespace cistern::cuda {

inline constexpr int kQueriesPerWarp = 16;

// Items for one launch.
struct ItemList {
  dim3 Grid(const AttentionArgs& args, int queries_per_block) const {
    const int shares = CeilDiv(most_rows * args.group_size(), queries_per_block);
    return {static_cast<unsigned>(args.kv.num_kv_heads * shares),
            static_cast<unsigned>(items.size())};
  }

  std::span<const AttentionItem> items;
  int most_rows = 1;  // In one of them.
};

// portable_attention.cu. A context that is not cut gives the same bits in both kernels.
inline constexpr int kPortableTileTokens = 32;
inline constexpr int kPortablePrefillWarps = 4;
cudaError_t PreparePortableAttention(DType dtype);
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
