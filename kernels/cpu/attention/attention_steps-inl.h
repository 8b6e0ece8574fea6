// The steps of attention over one segment, on vector registers: scores, weights, and weighted
// values.
#if defined(CISTERN_KERNELS_CPU_ATTENTION_STEPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_ATTENTION_STEPS_INL_H_
#undef CISTERN_KERNELS_CPU_ATTENTION_STEPS_INL_H_
#else
#define CISTERN_KERNELS_CPU_ATTENTION_STEPS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/cpu/attention/attention_segment.h"
#include "kernels/cpu/attention/segment_fetcher.h"
#include "kernels/cpu/attention/widen_codes-inl.h"
#include "kernels/cpu/indexing.h"
#include "kernels/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

// Finds a segment's keys and values, and prefetches the next segment's at the rate that these are
// read. `Stored` is int8_t for an int8 pool, whose codes are widened as they are loaded.
template <typename Stored>
class SegmentReader {
 public:
  // A row of a block's values is one token's, or a pair of tokens'.
  static constexpr int kValueRows = kBlockSize / kNumbersIn<Stored>;

  SegmentReader(const KvLayer& kv, const Segment& segment, const SegmentFetcher& next)
      : head_size_(kv.head_size), next_(next) {
    for (size_t i = 0; i < kSegmentBlocks; ++i) {
      const BlockId block = segment.blocks[std::min(i, segment.blocks.size() - 1)];
      blocks_[i] = ValuesOf<Stored>(kv, block, segment.kv_head);
    }
  }

  int head_size() const { return head_size_; }

  // An index past the segment's end gives its last block.
  const Stored* Values(int block) const { return blocks_[block]; }
  const Stored* Keys(int block) const { return RowOf(blocks_[block], kValueRows, head_size_); }

  // For an int8 pool, the scales of the keys from `token` on, and that of one row of values in
  // every lane. No other pool has any.
  HWY_INLINE Vec KeyScales([[maybe_unused]] int token) const {
    if constexpr (kHasCodes) return KeyScalesOf(PartWith(token), token % kBlockSize);
    return Splat(0);
  }
  HWY_INLINE Vec ValueScales([[maybe_unused]] int row) const {
    if constexpr (kHasCodes) return ValueScalesOf(PartWith(row), row % kBlockSize);
    return Splat(0);
  }

  static HWY_INLINE Vec LoadScaled(const Stored* from, [[maybe_unused]] Vec scales) {
    if constexpr (kHasCodes) {
      return WidenCodes<KvFormat::kInt8>(from, scales);
    } else {
      return Load(from);
    }
  }

  // Call it in each iteration of a loop that reads kVectors vectors an iteration.
  template <int kVectors>
  HWY_INLINE void FetchAhead(size_t step) {
    constexpr size_t kStepsPerFetch =
        SegmentFetcher::kBytesPerFetch / sizeof(Stored) / kVectors / kLanes;
    if (step % kStepsPerFetch == 0) next_.Fetch();
  }

 private:
  static constexpr bool kHasCodes = std::is_same_v<Stored, int8_t>;

  CodedPart PartWith(int token) const { return {blocks_[token / kBlockSize], head_size_}; }

  int head_size_;
  SegmentFetcher next_;
  std::array<Stored*, kSegmentBlocks> blocks_;
};

// Tiles of few queries are wider, to have enough independent sums.
constexpr int VectorsFor(int num_queries) { return num_queries <= 3 ? 4 : 2; }

// Some tokens of a segment.
struct Tokens {
  int first = 0;
  int end = 0;
};

// What a query sees of the segment at `start`.
inline Tokens SeenBy(const QueryRun& run, int query, int start) {
  const int position = run.Position(query);
  return {std::max(0, run.rules.FirstVisible(position) - start),
          std::min(run.method.num_tokens, position + 1 - start)};
}

// Some of the run's queries, in the form that keys of type `Stored` are multiplied by. If that is
// bf16 pairs, they are written to `idle`, which is unused until the scores are computed.
template <typename Stored>
HWY_INLINE const float* RoundQueries(const QueryRun& run, int query, int count, Partials idle) {
  const float* queries = RowOf(run.queries, query, idle.head_size());
  if constexpr (IsPair<Stored>) {
    RoundToPairs<Stored>(queries, count * idle.head_size(), idle.values(0));
    return idle.values(0);
  }
  return queries;
}

// Scores at least the keys of `tokens`.
template <int kRows, typename Stored>
HWY_NOINLINE void ScoreKeys(SegmentReader<Stored>& segment, const float* queries, Tokens tokens,
                            float* scores) {
  constexpr int kVectors = VectorsFor(kRows);
  const ptrdiff_t size = segment.head_size() / kNumbersIn<Stored>;
  constexpr int kWidth = kVectors * kLanes;
  for (int token = tokens.first / kWidth * kWidth; token < tokens.end; token += kWidth) {
    const Stored* keys[kVectors];
    Vec scales[kVectors];
    CISTERN_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int first = token + (v * kLanes);
      keys[v] = segment.Keys(first / kBlockSize) + (first % kBlockSize);
      scales[v] = segment.KeyScales(first);
    }
    Tile<kRows, kVectors, UnitOf<Stored>> tile;
    tile.Clear();
    for (ptrdiff_t i = 0; i < size; ++i) {
      segment.template FetchAhead<kVectors>(i);
      tile.AddProducts(queries + i, size, [&](int v) HWY_ATTR {
        return segment.LoadScaled(RowOf(keys[v], i, kBlockSize), scales[v]);
      });
    }
    tile.Write(scores + token, kSegmentTokens);
  }
}

// ALiBi. The query is `distance` after the segment's first token.
inline void AddSlope(float slope, int distance, Tokens tokens, float* scores) {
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

// Turns a query's scores for the segment at `start` into weights, and gives `out` their maximum and
// sum.
template <typename Stored>
HWY_INLINE void MakeWeights(const QueryRun& run, int query, int start, Tokens seen, float* scores,
                            Partials out) {
  if (!run.rules.slopes.empty()) {
    AddSlope(run.Slope(query), run.Position(query) - start, seen, scores);
  }
  Softmax<Stored>(scores, seen, out.max(0), out.sum(0));
}

// Sums one tile of columns of the values of `tokens`, adding to the sums in `out` if `resume`.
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
      return hn::And(segment.LoadScaled(value + (v * kLanes), Splat(0)),
                     hn::BitCast(Floats(), hn::Set(Words(), mask)));
    });
  };
  constexpr bool kMayBeHalf = kTokens == 2 && kRows == 1;
  if (kMayBeHalf && tokens.first % 2 != 0) add_half(tokens.first / 2, 0xFFFF0000U);
  const int end = tokens.end / kTokens;
  for (int row = CeilDiv(tokens.first, kTokens); row < end;) {
    const Stored* value = values_in(row);
    for (const int stop = std::min(end, (row / kValueRows + 1) * kValueRows); row < stop; ++row) {
      segment.template FetchAhead<kVectors>(row);
      const Vec scales = segment.ValueScales(row);
      tile.AddProducts(weights + row, kSegmentTokens, [&](int v) HWY_ATTR {
        return segment.LoadScaled(value + (v * kLanes), scales);
      });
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

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
