#include "kernels/cpu/attention_segment.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>

#include "kernels/cpu/indexing.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_segment.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

void MergePartials(Partials parts, int count, Partials totals) {
  for (int query = 0; query < count; ++query) {
    if (parts.sum(query) == 0) continue;
    const float rise = parts.max(query) - totals.max(query);
    const float shrink = std::exp(-std::abs(rise));
    const float total_scale = rise > 0 ? shrink : 1;
    const float part_scale = rise > 0 ? 1 : shrink;
    totals.max(query) = std::max(totals.max(query), parts.max(query));
    totals.sum(query) = (totals.sum(query) * total_scale) + (parts.sum(query) * part_scale);
    float* total = totals.values(query);
    const float* part = parts.values(query);
    for (int i = 0; i < totals.head_size(); i += kLanes) {
      Store(hn::MulAdd(Load(total + i), Splat(total_scale), Load(part + i) * Splat(part_scale)),
            total + i);
    }
  }
}

static_assert(kBlockSize % kLanes == 0);
static_assert(kMaxTileRows * (kSegmentTokens + Partials::FloatsEach(kMaxHeadSize)) <=
              kSegmentScratchFloats);

// Finds a segment's keys and values, and fetches the next segment's as fast as they are read.
// Blocks are scattered, so the hardware would not see them coming.
template <typename Stored>
class SegmentReader {
 public:
  // A row of a block's values is one token's, or a pair of tokens'.
  static constexpr int kValueRows = kBlockSize / kNumbersIn<Stored>;

  SegmentReader(const KvLayer& kv, const Segment& segment, const Segment& next)
      : head_size_(kv.head_size), num_to_fetch_(next.blocks.size()) {
    for (size_t i = 0; i < kSegmentBlocks; ++i) {
      const auto find = [&](const Segment& in) {
        const BlockId block = in.blocks[std::min(i, in.blocks.size() - 1)];
        return reinterpret_cast<const Stored*>(ValuesOf<Number>(kv, block, in.kv_head));
      };
      blocks_[i] = find(segment);
      next_blocks_[i] = next.blocks.empty() ? nullptr : find(next);
    }
  }

  int head_size() const { return head_size_; }

  // Blocks past the segment's last repeat it.
  const Stored* Values(int block) const { return blocks_[block]; }
  const Stored* Keys(int block) const { return RowOf(blocks_[block], kValueRows, head_size_); }

  // To be called at each step of a loop that reads kVectors in each.
  template <int kVectors>
  HWY_INLINE void FetchAhead(size_t step) {
    constexpr size_t kStepsPerFetch = kStreams * kLine / (kVectors * kLanes);
    if (step % kStepsPerFetch != 0 || num_fetched_ >= num_to_fetch_) return;
    CISTERN_UNROLL for (size_t i = 0; i < kStreams; ++i) {
      PrefetchToL2(next_blocks_[num_fetched_ + i] + offset_);
    }
    offset_ += kLine;
    if (offset_ >= 2 * kValueRows * head_size_) {
      offset_ = 0;
      num_fetched_ += kStreams;
    }
  }

 private:
  using Number = std::conditional_t<IsPair<Stored>, Bf16, Stored>;

  // Memory is fastest when a few pages at a time are each read from start to end.
  static constexpr size_t kStreams = 4;
  static constexpr int kLine = 64 / sizeof(Stored);

  int head_size_;
  int offset_ = 0;  // In each of the blocks being fetched.
  size_t num_fetched_ = 0;
  size_t num_to_fetch_;
  std::array<const Stored*, kSegmentBlocks> blocks_;
  std::array<const Stored*, kSegmentBlocks> next_blocks_;
};

// Tiles of few queries are wider, to have enough independent sums.
constexpr int VectorsFor(int num_queries) { return num_queries <= 3 ? 4 : 2; }

// Some tokens of a segment.
struct Tokens {
  int first = 0;
  int end = 0;
};

// Scores at least the keys of `tokens`.
template <int kRows, typename Stored>
HWY_NOINLINE void ScoreKeys(SegmentReader<Stored>& segment, const float* queries, Tokens tokens,
                            float* scores) {
  constexpr int kVectors = VectorsFor(kRows);
  const ptrdiff_t size = segment.head_size() / kNumbersIn<Stored>;
  constexpr int kWidth = kVectors * kLanes;
  for (int token = tokens.first / kWidth * kWidth; token < tokens.end; token += kWidth) {
    const Stored* keys[kVectors];
    CISTERN_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int first = token + (v * kLanes);
      keys[v] = segment.Keys(first / kBlockSize) + (first % kBlockSize);
    }
    Tile<kRows, kVectors, UnitOf<Stored>> tile;
    tile.Clear();
    for (ptrdiff_t i = 0; i < size; ++i) {
      segment.template FetchAhead<kVectors>(i);
      tile.AddProducts(queries + i, size,
                       [&](int v) HWY_ATTR { return Load(RowOf(keys[v], i, kBlockSize)); });
    }
    tile.Write(scores + token, kSegmentTokens);
  }
}

// ALiBi. The query is `distance` after the segment's first token.
void AddSlope(float slope, int distance, Tokens tokens, float* scores) {
  for (int i = tokens.first / kLanes * kLanes; i < tokens.end; i += kLanes) {
    const Vec offsets = hn::Iota(Floats(), 0.0F) + Splat(static_cast<float>(i - distance));
    Store(hn::MulAdd(offsets, Splat(slope), Load(scores + i)), scores + i);
  }
}

// Turns the scores of `tokens` into weights, or pairs of them. The others may hold anything.
template <typename Stored>
void Softmax(float* scores, Tokens tokens, float& max, float& sum) {
  const int end = RoundUp(tokens.end, 2 * kLanes);
  std::fill(scores, scores + tokens.first, -std::numeric_limits<float>::infinity());
  std::fill(scores + tokens.end, scores + end, -std::numeric_limits<float>::infinity());
  Vec even = Load(scores);
  Vec odd = Load(scores + kLanes);
  for (int i = 2 * kLanes; i < end; i += 2 * kLanes) {
    even = hn::Max(even, Load(scores + i));
    odd = hn::Max(odd, Load(scores + i + kLanes));
  }
  const Vec largest = hn::MaxOfLanes(Floats(), hn::Max(even, odd));
  Vec total = Splat(0);
  for (int i = 0; i < end; i += 2 * kLanes) {
    const Vec first = Exp(Load(scores + i) - largest);
    const Vec second = Exp(Load(scores + i + kLanes) - largest);
    if constexpr (IsPair<Stored>) {
      Stored::Store(first, second, scores + (i / 2));
    } else {
      Store(first, scores + i);
      Store(second, scores + i + kLanes);
    }
    total = (total + first) + second;
  }
  max = hn::GetLane(largest);
  sum = Sum(total);
}

// Sums one tile of columns of the values of `tokens`, going on from `out` if `resume`.
template <int kRows, int kVectors, typename Stored>
HWY_INLINE void WeighColumns(SegmentReader<Stored>& segment, const float* weights, Tokens tokens,
                             bool resume, int column, Partials out) {
  const ptrdiff_t size = segment.head_size();
  constexpr int kTokens = kNumbersIn<Stored>;  // In a row of values.
  constexpr int kValueRows = SegmentReader<Stored>::kValueRows;
  const auto values_in = [&](int row) {
    return RowOf(segment.Values(row / kValueRows), row % kValueRows, size) + column;
  };
  Tile<kRows, kVectors, UnitOf<Stored>> tile;
  resume ? tile.Read(out.values(0) + column, out.stride()) : tile.Clear();
  // Of a pair that is only half inside `tokens`, the other half may hold anything.
  const auto add_half = [&](int row, uint32_t mask) HWY_ATTR {
    const Stored* value = values_in(row);
    tile.AddProducts(weights + row, kSegmentTokens, [&](int v) HWY_ATTR {
      return hn::And(Load(value + (v * kLanes)), hn::BitCast(Floats(), hn::Set(Words(), mask)));
    });
  };
  constexpr bool kMayBeHalf = kTokens == 2 && kRows == 1;
  if (kMayBeHalf && tokens.first % 2 != 0) add_half(tokens.first / 2, 0xFFFF0000U);
  const int end = tokens.end / kTokens;
  for (int row = CeilDiv(tokens.first, kTokens); row < end;) {
    const Stored* value = values_in(row);
    for (const int stop = std::min(end, (row / kValueRows + 1) * kValueRows); row < stop; ++row) {
      segment.template FetchAhead<kVectors>(row);
      tile.AddProducts(weights + row, kSegmentTokens,
                       [&](int v) HWY_ATTR { return Load(value + (v * kLanes)); });
      value += size;
    }
  }
  if (kMayBeHalf && tokens.end % 2 != 0) add_half(end, 0x0000FFFFU);
  tile.Write(out.values(0) + column, out.stride());
}

template <int kRows, typename Stored>
HWY_NOINLINE void WeighValues(SegmentReader<Stored>& segment, const float* weights, Tokens tokens,
                              bool resume, Partials out) {
  int column = 0;
  if constexpr (constexpr int kVectors = VectorsFor(kRows); kVectors > 2) {
    for (; column + (kVectors * kLanes) <= segment.head_size(); column += kVectors * kLanes) {
      WeighColumns<kRows, kVectors>(segment, weights, tokens, resume, column, out);
    }
  }
  for (; column < segment.head_size(); column += 2 * kLanes) {
    WeighColumns<kRows, 2>(segment, weights, tokens, resume, column, out);
  }
}

// A weight of zero would not hide a NaN in a token that a query does not see. So the queries share
// only the tokens that all of them see, and each does its first few and its last few alone. No
// pair of tokens is cut between the two, as that would change the sum's rounding.
template <int kRows, typename Stored>
void WeighSeenValues(SegmentReader<Stored>& segment, const float* weights, const Tokens* seen,
                     Partials out) {
  const auto weigh_alone = [&](int r, Tokens tokens, bool resume) {
    WeighValues<1>(segment, RowOf(weights, r, kSegmentTokens), tokens, resume, out.From(r));
  };
  constexpr int kTokens = kNumbersIn<Stored>;
  const int first_shared = RoundUp(seen[kRows - 1].first, kTokens);
  const Tokens shared = {first_shared, std::max(seen[0].end / kTokens * kTokens, first_shared)};
  const bool staggered = seen[0].first != shared.first;
  for (int r = 0; staggered && r < kRows; ++r) {
    weigh_alone(r, {seen[r].first, std::min(seen[r].end, shared.first)}, /*resume=*/false);
  }
  WeighValues<kRows>(segment, weights, shared, /*resume=*/staggered, out);
  for (int r = 0; r < kRows; ++r) {
    if (seen[r].end > shared.end) weigh_alone(r, {shared.end, seen[r].end}, /*resume=*/true);
  }
}

// Takes the run's queries from `query` on, each of which sees some of the segment at `start`.
template <int kRows = kMaxTileRows, typename Stored>
void AttendTile(SegmentReader<Stored>& segment, int start, const QueryRun& run, int query,
                int num_queries, float* scores, Partials out) {
  if constexpr (kRows > 1) {
    if (num_queries < kRows) {
      AttendTile<kRows - 1>(segment, start, run, query, num_queries, scores, out);
      return;
    }
  }
  std::array<Tokens, kRows> seen;
  for (int r = 0; r < kRows; ++r) {
    const int position = run.Position(query + r);
    seen[r] = {std::max(0, run.rules.FirstVisible(position) - start),
               std::min(kSegmentTokens, position + 1 - start)};
  }
  const float* queries = RowOf(run.queries, query, segment.head_size());
  if constexpr (IsPair<Stored>) {
    // The pairs wait in `out`, which is idle until the scores are made.
    RoundToPairs<Stored>(queries, kRows * segment.head_size(), out.values(0));
    queries = out.values(0);
  }
  ScoreKeys<kRows>(segment, queries, {seen.front().first, seen.back().end}, scores);
  for (int r = 0; r < kRows; ++r) {
    float* row = RowOf(scores, r, kSegmentTokens);
    if (!run.rules.slopes.empty()) {
      AddSlope(run.Slope(query + r), run.Position(query + r) - start, seen[r], row);
    }
    Softmax<Stored>(row, seen[r], out.max(r), out.sum(r));
  }
  WeighSeenValues<kRows>(segment, scores, seen.data(), out);
}

template <typename Stored>
void Attend(const KvLayer& kv, const QueryRun& run, const Segment& segment, const Segment& next,
            float* scratch, Partials totals) {
  SegmentReader<Stored> reader(kv, segment, next);
  const Partials parts(RowOf(scratch, kMaxTileRows, kSegmentTokens), kv.head_size);
  const auto first_query_from = [&](int64_t position) {
    return static_cast<int>(
        std::clamp<int64_t>((position * run.group_size) - run.first, 0, run.count));
  };
  const int end = first_query_from(segment.start + kSegmentTokens - 1 + run.rules.window);
  for (int query = first_query_from(segment.start); query < end; query += kMaxTileRows) {
    const int height = std::min(kMaxTileRows, end - query);
    AttendTile(reader, segment.start, run, query, height, scratch, parts);
    HWY_NAMESPACE::MergePartials(parts, height, totals.From(query));
  }
}

void AttendSegment(const KvLayer& kv, const QueryRun& run, const Segment& segment,
                   const Segment& next, float* scratch, Partials totals) {
#if HWY_TARGET == HWY_AVX3
  if (kv.dtype == DType::kBf16) {
    Attend<NativePair>(kv, run, segment, next, scratch, totals);
    return;
  }
#endif
  if (kv.dtype == DType::kF32) {
    Attend<float>(kv, run, segment, next, scratch, totals);
  } else {
    CISTERN_CHECK(kv.dtype == DType::kF16);
    Attend<F16>(kv, run, segment, next, scratch, totals);
  }
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(AttendSegment);
HWY_EXPORT(MergePartials);

void AttendSegment(const KvLayer& kv, const QueryRun& run, const Segment& segment,
                   const Segment& next, float* scratch, Partials totals) {
  HWY_DYNAMIC_DISPATCH(AttendSegment)(kv, run, segment, next, scratch, totals);
}

void MergePartials(Partials parts, int count, Partials totals) {
  HWY_DYNAMIC_DISPATCH(MergePartials)(parts, count, totals);
}

}  // namespace cistern::cpu
#endif
