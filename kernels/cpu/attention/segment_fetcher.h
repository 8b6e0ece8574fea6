#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "kernels/cpu/attention/attention_segment.h"
#include "kernels/cpu/indexing.h"

namespace cistern::cpu {

// Prefetches a segment's keys and values, a few cache lines at a time. Blocks are scattered, so the
// hardware prefetcher cannot predict them.
class SegmentFetcher {
 public:
  // Memory is fastest when a few pages at a time are each read from start to end.
  static constexpr size_t kStreams = 4;
  static constexpr int kLineBytes = 64;
  static constexpr int kBytesPerFetch = kStreams * kLineBytes;

  // The segment may have no blocks. One in each `period` calls of Fetch does anything.
  SegmentFetcher(const KvLayer& kv, const Segment& segment, int period = 1)
      : period_(period), part_bytes_(PartBytes(kv)), num_blocks_(segment.blocks.size()) {
    for (size_t i = 0; i < RoundUp(num_blocks_, kStreams); ++i) {
      blocks_[i] = PartOf(kv, segment.blocks[std::min(i, num_blocks_ - 1)], segment.kv_head);
    }
  }

  // Fetches the next kBytesPerFetch, if any are left.
  [[gnu::always_inline]] void Fetch() {
    if (num_fetched_ >= num_blocks_ || --calls_left_ > 0) return;
    calls_left_ = period_;
#pragma GCC unroll 4
    for (size_t i = 0; i < kStreams; ++i) {
      __builtin_prefetch(blocks_[num_fetched_ + i] + offset_, /*rw=*/0, /*locality=*/2);
    }
    offset_ += kLineBytes;
    if (offset_ >= part_bytes_) {
      offset_ = 0;
      num_fetched_ += kStreams;
    }
  }

 private:
  int period_;
  int calls_left_ = 0;
  int part_bytes_;
  int offset_ = 0;  // In each of the blocks being fetched.
  size_t num_fetched_ = 0;
  size_t num_blocks_;
  std::array<const std::byte*, kSegmentBlocks> blocks_{};
};

}  // namespace cistern::cpu
