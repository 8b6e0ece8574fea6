// Shares attention's work among threads. The arithmetic is in attention_segment.cc.
#include "kernels/cpu/attention/attention.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/cpu/attention/attention_segment.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/indexing.h"
#include "kernels/kv_codes.h"

namespace cistern::cpu {
namespace {

// The most queries that share each pass over a segment.
constexpr int kMaxRunQueries = 48;

// A thread's scratch holds what AttendSegment needs, then a run's queries, then their totals.
struct AttentionScratch {
  constexpr AttentionScratch(KvFormat format, int head_size)
      : queries_offset(kSegmentScratchFloats + (HasCodes(format) ? kWideSegmentFloats : 0)),
        run_queries(std::min(kMaxRunQueries, (kFloats - queries_offset) /
                                                 (head_size + Partials::FloatsEach(head_size)))),
        totals_offset(queries_offset + (run_queries * head_size)) {}

  static constexpr int kFloats = kMinPrivateScratchBytes / sizeof(float);

  int queries_offset;
  int run_queries;
  int totals_offset;
};
static_assert(AttentionScratch(KvFormat::kF32, kMaxHeadSize).run_queries == kMaxRunQueries);
static_assert(AttentionScratch(KvFormat::kInt8, kMaxHeadSize).run_queries >= 16);
static_assert(2 * kBlockSize * kMaxHeadSize <= kWideSegmentFloats);

SegmentMethod SegmentMethodFor(const KernelChoice& kernels, const KvLayer& kv) {
  SegmentMethod method = {.on_amx = kernels.AttendsOnAmx(kv.head_size)};
  if (!HasCodes(kv.format)) return method;
  if (kernels.BestKvFormat(kv.head_size) == KvFormat::kBf16) method.wide_format = KvFormat::kBf16;
  const size_t token_bytes = 2 * HeadBytes(method.wide_format, kv.head_size);
  const size_t tokens_that_fit = std::bit_floor(kWideSegmentFloats * sizeof(float) / token_bytes);
  method.num_tokens = std::min(kSegmentTokens, static_cast<int>(tokens_that_fit));
  return method;
}

void Clear(Partials partials, int count) {
  std::fill(partials.values(0), partials.values(count), 0.0F);
  for (int i = 0; i < count; ++i) partials.max(i) = -std::numeric_limits<float>::infinity();
}

int LengthOf(const BatchSequence& sequence) { return sequence.position + sequence.num_rows; }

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
        method_(SegmentMethodFor(workspace.kernels(), kv)),
        scratch_(kv.format, kv.head_size),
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
  // The segment that begins at `start`, of the sequence's first `length` positions.
  Segment SegmentAt(const BatchSequence& sequence, int length, int start, int kv_head) const {
    const int num_tokens = std::min(method_.num_tokens, length - start);
    return {.start = start,
            .blocks = std::span(sequence.block_table + (start / kBlockSize),
                                CeilDiv(num_tokens, kBlockSize)),
            .kv_head = kv_head};
  }

  // Where the first segment that a position sees begins.
  int FirstStart(int position) const {
    return rules_.FirstVisible(position) / method_.num_tokens * method_.num_tokens;
  }

  int64_t CostOf(const BatchSequence& sequence) const {
    return int64_t{sequence.num_rows} * std::min(LengthOf(sequence), rules_.window);
  }

  // Whether to divide a sequence among threads by segment. That pays when it has few rows and is so
  // much of the step's work that one task for each KV head would leave threads idle.
  bool IsSplit(const BatchSequence& sequence) const {
    return workspace_.num_threads() > 1 &&
           sequence.position >= FirstStart(sequence.position) + method_.num_tokens &&
           sequence.num_rows * group_size_ <= scratch_.run_queries &&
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
    const int rows_per_task = std::max(1, scratch_.run_queries / group_size_);
    if ((row - sequence.first_row) % rows_per_task != 0 || IsSplit(sequence)) return;

    float* scratch = workspace_.PrivateScratch(thread).data();
    const Partials totals(scratch + scratch_.totals_offset, kv_.head_size);
    const int position = PositionOf(sequence, row);
    const int end_position = std::min(position + rows_per_task, LengthOf(sequence));
    const int end = end_position * group_size_;
    for (int first = position * group_size_; first < end; first += scratch_.run_queries) {
      const int count = std::min(scratch_.run_queries, end - first);
      const QueryRun run = LoadQueries(sequence, kv_head, first, count, scratch);
      Clear(totals, count);
      for (int start = FirstStart(position); start < end_position; start += method_.num_tokens) {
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
    const int num_segments = CeilDiv(length, method_.num_tokens);
    const Partials totals(workspace_.SharedScratch().data(), kv_.head_size);
    const auto parts = [&](int place, int kv_head) {
      return totals.From((((place + 1) * kv_.num_kv_heads) + kv_head) * count);
    };
    Clear(totals, kv_.num_kv_heads * count);
    for (int done = FirstStart(sequence.position) / method_.num_tokens; done < num_segments;) {
      const int wave = std::min(SegmentsPerWave(sequence), num_segments - done);
      workspace_.ParallelFor(kv_.num_kv_heads * wave, [&](int task, int thread) {
        const int kv_head = task / wave;
        const int place = task % wave;
        float* scratch = workspace_.PrivateScratch(thread).data();
        Clear(parts(place, kv_head), count);
        const Segment segment =
            SegmentAt(sequence, length, (done + place) * method_.num_tokens, kv_head);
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
    const int start = segment.start + method_.num_tokens;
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
    float* queries = scratch + scratch_.queries_offset;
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
            .method = method_};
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
  SegmentMethod method_;
  AttentionScratch scratch_;
  int group_size_;
  int64_t total_cost_ = 0;
};

}  // namespace

void Attention(Workspace& workspace, Batch batch, FloatTensor qkv, const KvLayer& kv,
               const AttentionRules& rules, FloatTensor out) {
  AttentionJob(workspace, batch, qkv, kv, rules, out).Run();
}

}  // namespace cistern::cpu
