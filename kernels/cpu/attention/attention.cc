// Shares attention's work among threads. The arithmetic is in attention_segment.cc.
#include "kernels/cpu/attention/attention.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/cpu/attention/attention_segment.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/indexing.h"

namespace cistern::cpu {
namespace {

// How many queries share each pass over a segment.
constexpr int kMaxRunQueries = 48;

// A thread's scratch holds what AttendSegment needs, then a run's queries, then their totals.
constexpr int kTotalsOffset = kSegmentScratchFloats + (kMaxRunQueries * kMaxHeadSize);
static_assert((kTotalsOffset + (kMaxRunQueries * Partials::FloatsEach(kMaxHeadSize))) *
                  sizeof(float) <=
              kMinPrivateScratchBytes);

void Clear(Partials partials, int count) {
  std::fill(partials.values(0), partials.values(count), 0.0F);
  for (int i = 0; i < count; ++i) partials.max(i) = -std::numeric_limits<float>::infinity();
}

int LengthOf(const BatchSequence& sequence) { return sequence.position + sequence.num_rows; }

// The segment that begins at `start`, of the sequence's first `length` positions.
Segment SegmentAt(const BatchSequence& sequence, int length, int start, int kv_head) {
  const int num_tokens = std::min(kSegmentTokens, length - start);
  return {.start = start,
          .blocks = std::span(sequence.block_table + (start / kBlockSize),
                              CeilDiv(num_tokens, kBlockSize)),
          .kv_head = kv_head};
}

// One call of the op.
class AttentionJob {
 public:
  AttentionJob(Workspace& workspace, Batch batch, FloatTensor qkv, const KvLayer& kv,
               const AttentionRules& rules, FloatTensor out)
      : workspace_(workspace),
        batch_(batch),
        qkv_(qkv),
        kv_(kv),
        rules_(rules),
        out_(out),
        group_size_(out.cols / kv.head_size / kv.num_kv_heads) {
    for (const BatchSequence& sequence : batch) total_cost_ += CostOf(sequence) * kv.num_kv_heads;
  }

  void Run() {
    bool any_whole = false;
    for (const BatchSequence& sequence : batch_) {
      if (IsSplit(sequence)) {
        AttendSplit(sequence);
      } else {
        any_whole = true;
      }
    }
    if (!any_whole) return;
    // Later rows cost more, so they go first.
    workspace_.ParallelFor(kv_.num_kv_heads * out_.rows, [&](int task, int thread) {
      AttendWhole(out_.rows - 1 - (task / kv_.num_kv_heads), task % kv_.num_kv_heads, thread);
    });
  }

 private:
  // Where the first segment that a position sees begins.
  int FirstStart(int position) const {
    return rules_.FirstVisible(position) / kSegmentTokens * kSegmentTokens;
  }

  int64_t CostOf(const BatchSequence& sequence) const {
    return int64_t{sequence.num_rows} * std::min(LengthOf(sequence), rules_.window);
  }

  // Whether to divide a sequence among threads by segment. That pays when it has few rows and is so
  // much of the step's work that one task for each KV head would leave threads idle.
  bool IsSplit(const BatchSequence& sequence) const {
    return workspace_.num_threads() > 1 &&
           sequence.position >= FirstStart(sequence.position) + kSegmentTokens &&
           sequence.num_rows * group_size_ <= kMaxRunQueries &&
           CostOf(sequence) * 4 * workspace_.num_threads() > total_cost_ &&
           SegmentsPerWave(sequence) > 1;
  }

  // How many segments' partials the shared scratch holds, beside the totals.
  int SegmentsPerWave(const BatchSequence& sequence) const {
    const int floats =
        sequence.num_rows * group_size_ * kv_.num_kv_heads * Partials::FloatsEach(kv_.head_size);
    return (static_cast<int>(workspace_.SharedScratch().size()) / floats) - 1;
  }

  // If a task's rows start at `row`, computes their attention over all of their segments.
  void AttendWhole(int row, int kv_head, int thread) const {
    const BatchSequence& sequence = SequenceOf(batch_, row);
    const int rows_per_task = std::max(1, kMaxRunQueries / group_size_);
    if ((row - sequence.first_row) % rows_per_task != 0 || IsSplit(sequence)) return;

    float* scratch = workspace_.PrivateScratch(thread).data();
    const Partials totals(scratch + kTotalsOffset, kv_.head_size);
    const int position = PositionOf(sequence, row);
    const int end_position = std::min(position + rows_per_task, LengthOf(sequence));
    const int end = end_position * group_size_;
    for (int first = position * group_size_; first < end; first += kMaxRunQueries) {
      const int count = std::min(kMaxRunQueries, end - first);
      const QueryRun run = LoadQueries(sequence, kv_head, first, count, scratch);
      Clear(totals, count);
      for (int start = FirstStart(position); start < end_position; start += kSegmentTokens) {
        const Segment segment = SegmentAt(sequence, end_position, start, kv_head);
        AttendSegment(kv_, run, segment, SegmentAfter(segment, sequence, end_position), scratch,
                      totals);
      }
      StoreResults(sequence, kv_head, first, count, totals);
    }
  }

  void AttendSplit(const BatchSequence& sequence) const {
    const int first = sequence.position * group_size_;
    const int count = sequence.num_rows * group_size_;
    const int length = LengthOf(sequence);
    const int num_segments = CeilDiv(length, kSegmentTokens);
    const Partials totals(workspace_.SharedScratch().data(), kv_.head_size);
    const auto parts = [&](int place, int kv_head) {
      return totals.From((((place + 1) * kv_.num_kv_heads) + kv_head) * count);
    };
    Clear(totals, kv_.num_kv_heads * count);
    for (int done = FirstStart(sequence.position) / kSegmentTokens; done < num_segments;) {
      const int wave = std::min(SegmentsPerWave(sequence), num_segments - done);
      workspace_.ParallelFor(kv_.num_kv_heads * wave, [&](int task, int thread) {
        const int kv_head = task / wave;
        const int place = task % wave;
        float* scratch = workspace_.PrivateScratch(thread).data();
        Clear(parts(place, kv_head), count);
        const Segment segment =
            SegmentAt(sequence, length, (done + place) * kSegmentTokens, kv_head);
        AttendSegment(kv_, LoadQueries(sequence, kv_head, first, count, scratch), segment,
                      SegmentAfter(segment, sequence, length), scratch, parts(place, kv_head));
      });
      for (int place = 0; place < wave; ++place) {
        MergePartials(parts(place, 0), kv_.num_kv_heads * count, totals);
      }
      done += wave;
    }
    for (int kv_head = 0; kv_head < kv_.num_kv_heads; ++kv_head) {
      StoreResults(sequence, kv_head, first, count, totals.From(kv_head * count));
    }
  }

  // What a thread most likely reads next, given the order of tasks.
  Segment SegmentAfter(const Segment& segment, const BatchSequence& sequence, int length) const {
    const int start = segment.start + kSegmentTokens;
    if (start < length) return SegmentAt(sequence, length, start, segment.kv_head);
    const int kv_head = segment.kv_head + 1;
    if (kv_head < kv_.num_kv_heads) {
      return SegmentAt(sequence, length, FirstStart(length - 1), kv_head);
    }
    if (sequence.first_row == 0) return {};
    const BatchSequence& previous = SequenceOf(batch_, sequence.first_row - 1);
    return SegmentAt(previous, LengthOf(previous), FirstStart(LengthOf(previous) - 1),
                     /*kv_head=*/0);
  }

  // A query's head in `tensor`. Queries are numbered as in QueryRun::first.
  float* HeadOf(FloatTensor tensor, const BatchSequence& sequence, int kv_head, int query) const {
    const int row = sequence.first_row + (query / group_size_) - sequence.position;
    return RowOf(RowOf(tensor, row), (kv_head * group_size_) + (query % group_size_),
                 kv_.head_size);
  }

  QueryRun LoadQueries(const BatchSequence& sequence, int kv_head, int first, int count,
                       float* scratch) const {
    float* queries = scratch + kSegmentScratchFloats;
    for (int i = 0; i < count; ++i) {
      ScaleRow(HeadOf(qkv_, sequence, kv_head, first + i), kv_.head_size, rules_.scale,
               RowOf(queries, i, kv_.head_size));
    }
    AttentionRules rules = rules_;
    if (!rules.slopes.empty())
      rules.slopes = {RowOf(rules.slopes.data(), kv_head, group_size_),
                      static_cast<size_t>(group_size_)};
    return {.queries = queries,
            .first = first,
            .count = count,
            .group_size = group_size_,
            .rules = rules,
            .on_amx = workspace_.kernels().AttendsOnAmx(kv_.head_size)};
  }

  void StoreResults(const BatchSequence& sequence, int kv_head, int first, int count,
                    Partials totals) const {
    for (int i = 0; i < count; ++i) {
      ScaleRow(totals.values(i), kv_.head_size, 1 / totals.sum(i),
               HeadOf(out_, sequence, kv_head, first + i));
    }
  }

  Workspace& workspace_;
  Batch batch_;
  FloatTensor qkv_;
  KvLayer kv_;
  AttentionRules rules_;
  FloatTensor out_;
  int group_size_;
  int64_t total_cost_ = 0;
};

}  // namespace

void Attention(Workspace& workspace, Batch batch, FloatTensor qkv, const KvLayer& kv,
               const AttentionRules& rules, FloatTensor out) {
  AttentionJob(workspace, batch, qkv, kv, rules, out).Run();
}

}  // namespace cistern::cpu
