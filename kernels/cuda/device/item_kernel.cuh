// Launching an attention kernel over a list of items.
//
// The grid has a row for each item. An item's queries for one KV head are its rows times the heads
// of that group, and BlockX() counts KV heads and then shares of their queries.
#pragma once

#include "kernels/cuda/attention/attention_parts.h"
#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {

struct ItemKernel {
  cudaError_t Prepare() const { return AllowSharedBytes(function, shared_bytes); }

  void Launch(cudaStream_t stream, const AttentionArgs& args, const ItemList& list) const {
    const int shares = CeilDiv(list.most_rows * args.group_size(), queries_per_block);
    const dim3 grid(args.kv.num_kv_heads * shares, list.items.size());
    LaunchEarly(stream, {grid, threads, shared_bytes}, function, args, list.items.data());
  }

  void (*function)(AttentionArgs, const AttentionItem*) = nullptr;
  int queries_per_block = 0;
  int threads = 0;
  int shared_bytes = 0;
};

}  // namespace cistern::cuda
