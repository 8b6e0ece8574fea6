// A batch as kernels read it. These lists are in device memory, so a graph's launches stay the same
// from step to step while what they work on changes.
#pragma once

#include <span>

#include "common/ids.h"

namespace cistern::cuda {

// The most rows in one AttentionItem.
inline constexpr int kItemRows = 128;

// The `num_top` of a ScoreRow or SampleRow that only pads its list.
inline constexpr int kPaddingRequest = -1;

// Where a row's token belongs.
struct RowPlace {
  const BlockId* block_table = nullptr;  // Null if the row is padding.
  int position = 0;
};

// Some rows of one sequence, to attend to positions [kv_begin, kv_end) as far as each row may. Rows
// that are padding have no positions, and get zeros.
struct AttentionItem {
  const BlockId* block_table = nullptr;
  int first_row = 0;
  int num_rows = 0;  // Zero if the item only pads its list.
  int position = 0;  // Of its first row.
  int kv_begin = 0;
  int kv_end = 0;
  int first_partial = -1;  // Where its rows' results go, if it has only a piece of their context.
};

// A row whose context is cut into pieces. Piece i leaves partial result first_partial + i * stride.
struct CutRow {
  int row = 0;
  int num_pieces = 0;  // Zero if the entry only pads its list.
  int first_partial = 0;
  int stride = 0;
};

struct BatchPlan {
  const RowPlace* places = nullptr;        // One for each row.
  std::span<const AttentionItem> decode;   // For the sequences that have one row.
  std::span<const AttentionItem> prefill;  // For the others.
  int most_prefill_rows = 0;               // In one item.
  std::span<const CutRow> cut_rows;
};

// A partial result has, for each head, the undivided output, the largest score and the sum of the
// weights, padded to 16 bytes.
constexpr int PartialFloats(int head_size) { return head_size + 4; }

}  // namespace cistern::cuda
