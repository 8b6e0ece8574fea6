// Where things are in tensors, batches and the KV pool.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "common/capacity.h"
#include "kernels/cpu/float_tensor.h"
#include "kernels/views.h"

namespace cistern::cpu {

// Row `row` of a row-major array, without overflow in a large one.
template <typename T>
constexpr T* RowOf(T* data, ptrdiff_t row, ptrdiff_t stride) {
  return data + (row * stride);
}

inline float* RowOf(FloatTensor tensor, int row) { return RowOf(tensor.data, row, tensor.cols); }

// Copies a row's inputs for `count` columns of a matrix, from a part of its input_order.
inline void GatherInputs(const float* row, const int* order, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] = order[i] < 0 ? 0 : row[order[i]];
}

inline const BatchSequence& SequenceOf(Batch batch, int row) {
  return *(std::ranges::upper_bound(batch, row, {}, &BatchSequence::first_row) - 1);
}

inline int PositionOf(const BatchSequence& sequence, int row) {
  return sequence.position + row - sequence.first_row;
}

// Where a sequence's token at `position` is among the pool's tokens.
inline size_t PoolIndexOf(const BlockId* block_table, int position) {
  const size_t block = block_table[position / kBlockSize].value();
  return (block * kBlockSize) + (position % kBlockSize);
}

// The size of one head's part of a block, and where that part is.
inline int PartBytes(const KvLayer& kv) {
  return 2 * kBlockSize * static_cast<int>(HeadBytes(kv.format, kv.head_size));
}

inline std::byte* PartOf(const KvLayer& kv, BlockId block, int head) {
  return RowOf(kv.data, (ptrdiff_t{block.value()} * kv.num_kv_heads) + head, PartBytes(kv));
}

// One head's part of a block holds values as [kBlockSize, head_size], then keys as
// [head_size, kBlockSize]: in both, what attention puts across a vector's lanes is contiguous. With
// the keys last, a load that overhangs a value's end stays inside the block.
//
// In bf16 the numbers are in pairs, along what attention sums over: values are
// [kBlockSize / 2, head_size, 2], and keys [head_size / 2, kBlockSize, 2].
template <typename Stored>
Stored* ValuesOf(const KvLayer& kv, BlockId block, int head) {
  return reinterpret_cast<Stored*>(PartOf(kv, block, head));
}

template <typename Stored>
Stored* KeysOf(const KvLayer& kv, BlockId block, int head) {
  return RowOf(ValuesOf<Stored>(kv, block, head), kBlockSize, kv.head_size);
}

// In an 8-bit pool, the codes are in that same order, and the bits of each token's two CodeScales
// follow them.
struct CodedPart {
  CodedPart(const KvLayer& kv, BlockId block, int head)
      : CodedPart(ValuesOf<int8_t>(kv, block, head), kv.head_size) {}
  CodedPart(int8_t* start, int head_size)
      : values(start),
        keys(RowOf(values, kBlockSize, head_size)),
        value_scales(reinterpret_cast<uint32_t*>(RowOf(keys, kBlockSize, head_size))),
        key_scales(value_scales + kBlockSize) {}

  int8_t* values;
  int8_t* keys;
  uint32_t* value_scales;
  uint32_t* key_scales;
};

}  // namespace cistern::cpu
