// Attention over one segment: a fixed range of positions. A query's result is that of each segment
// on its own, merged in order. So its bits are the same whether one thread goes through the
// segments with many queries, as in prefill, or several threads share them, as in decoding.
#pragma once

#include <cstddef>
#include <span>

#include "common/capacity.h"
#include "common/units.h"
#include "kernels/views.h"

namespace cistern::cpu {

// The most that a segment has. Those of an 8-bit pool may be shorter.
inline constexpr int kSegmentTokens = 256;
inline constexpr int kSegmentBlocks = kSegmentTokens / kBlockSize;

// A view of one partial softmax for each of some queries.
class Partials {
 public:
  // Values are padded for the widest tile, and followed by a cache line for the two scalars.
  static constexpr int FloatsEach(int head_size) { return RoundUp(head_size, 32) + 16; }

  Partials(float* data, int head_size) : data_(data), head_size_(head_size) {}

  int head_size() const { return head_size_; }
  ptrdiff_t stride() const { return FloatsEach(head_size_); }
  Partials From(int query) const { return {values(query), head_size_}; }

  // The largest score so far; the sum of the weights, e^(score - max); the weighted sum of values.
  float& max(int query) const { return values(query + 1)[-2]; }
  float& sum(int query) const { return values(query + 1)[-1]; }
  float* values(int query) const { return data_ + (query * stride()); }

 private:
  float* data_;
  int head_size_;
};

// How the segments of one layer are computed.
struct SegmentMethod {
  int num_tokens = kSegmentTokens;  // In each of them.
  bool on_amx = false;              // For bf16 numbers, as KernelChoice::AttendsOnAmx says.

  // What an 8-bit pool's segment is widened to: kF32 or kBf16.
  KvFormat wide_format = KvFormat::kF32;
};

// Consecutive queries of one sequence that read one KV head, in order of position and then of head.
struct QueryRun {
  int Position(int query) const { return (first + query) / group_size; }
  float Slope(int query) const { return rules.slopes[(first + query) % group_size]; }

  const float* queries = nullptr;  // [count, head_size], already scaled.
  int first = 0;                   // Position * group_size + index in the group.
  int count = 0;
  int group_size = 0;
  AttentionRules rules;  // With the slopes of this group alone.
  SegmentMethod method;
};

// One KV head's part of a segment of a sequence.
struct Segment {
  int start = 0;                    // Its first position.
  std::span<const BlockId> blocks;  // At most kSegmentBlocks.
  int kv_head = 0;
};

// A pool in bf16 needs AVX-512 BF16. Queries and weights are then rounded to bf16 too. With a head
// smaller than this, a vector load at the end of the values would read past the block.
inline constexpr int kMinBf16HeadSize = 4;

// AMX takes heads that are a multiple of kAmxStepInputs, up to this.
inline constexpr int kMaxAmxHeadSize = 256;

// Scratch that AttendSegment needs: scores and partials for the tallest tile.
inline constexpr int kSegmentScratchFloats =
    16 * (kSegmentTokens + Partials::FloatsEach(kMaxAmxHeadSize));

// With an 8-bit pool it needs this much more, for the widened segment.
inline constexpr int kWideSegmentFloats = 32 * 1024;

// Merges into `totals` what each query gets from those of the segment's positions that it sees.
// Meanwhile fetches `next`, which may have no blocks, into this thread's cache.
void AttendSegment(const KvLayer& kv, const QueryRun& run, const Segment& segment,
                   const Segment& next, float* scratch, Partials totals);

// Merges the first `count` of `parts` into `totals`. Merging into cleared totals changes no bit,
// and nor does merging parts that are still cleared.
void MergePartials(Partials parts, int count, Partials totals);

}  // namespace cistern::cpu
