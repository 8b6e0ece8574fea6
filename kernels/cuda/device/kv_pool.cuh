// The layout of a 16-bit pool. A block is [num_kv_heads, keys then values, kBlockSize, head_size],
// so all that one head needs of it is one run of memory. No stored value is infinite or NaN.
#pragma once

#include <cstddef>

#include "common/capacity.h"
#include "kernels/views.h"

namespace cistern::cuda {

// The index of a position among all the pool's tokens.
__device__ inline ptrdiff_t SlotOf(const BlockId* block_table, int position) {
  return (ptrdiff_t{block_table[position / kBlockSize].value()} * kBlockSize) +
         (position % kBlockSize);
}

// The numbers that one head has in one block: its keys and its values.
__device__ inline ptrdiff_t NumbersPerHead(const KvLayer& kv) {
  return ptrdiff_t{2} * kBlockSize * kv.head_size;
}

// Which of the pool's parts, each one head of one block, has this position.
__device__ inline ptrdiff_t PartIndexOf(const KvLayer& kv, const BlockId* block_table, int position,
                                        int kv_head) {
  const ptrdiff_t block = block_table[position / kBlockSize].value();
  return (block * kv.num_kv_heads) + kv_head;
}

// The key of a position. Those of the later positions in its block follow it.
template <typename T>
__device__ T* KeyOf(const KvLayer& kv, const BlockId* block_table, int position, int kv_head) {
  const ptrdiff_t part = PartIndexOf(kv, block_table, position, kv_head);
  return reinterpret_cast<T*>(kv.data) + (part * NumbersPerHead(kv)) +
         (position % kBlockSize * kv.head_size);
}

template <typename T>
__device__ T* ValueBeside(T* key, ptrdiff_t head_size) {
  return key + (kBlockSize * head_size);
}

}  // namespace cistern::cuda
