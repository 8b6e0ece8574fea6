#include "kernels/cpu/attention/attention_segment.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/amx_tiles.h"
#include "kernels/cpu/indexing.h"
#include "kernels/cpu/matmul/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention/attention_segment.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/attention/amx_attention-inl.h"
#include "kernels/cpu/attention/attention_steps-inl.h"
#include "kernels/cpu/attention/widen_codes-inl.h"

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

// Takes up to `num_queries` of the run's queries from `query` on, each of which sees some of the
// segment at `start`. Returns how many it took.
template <int kRows = kMaxTileRows, typename Stored>
int AttendTile(SegmentReader<Stored>& segment, int start, const QueryRun& run, int query,
               int num_queries, float* scores, Partials out) {
  if constexpr (kRows > 1) {
    if (num_queries < kRows) {
      return AttendTile<kRows - 1>(segment, start, run, query, num_queries, scores, out);
    }
  }
  std::array<Tokens, kRows> seen;
  for (int r = 0; r < kRows; ++r) seen[r] = SeenBy(run, query + r, start);
  ScoreKeys<kRows>(segment, RoundQueries<Stored>(run, query, kRows, out),
                   {seen.front().first, seen.back().end}, scores);
  for (int r = 0; r < kRows; ++r) {
    MakeWeights<Stored>(run, query + r, start, seen[r], RowOf(scores, r, kSegmentTokens),
                        out.From(r));
  }
  WeighSeenValues<kRows>(segment, scores, seen.data(), out);
  return kRows;
}

template <typename Stored, int kTileRows = kMaxTileRows,
          auto kAttendTile = AttendTile<kTileRows, Stored>>
void Attend(const KvLayer& kv, const QueryRun& run, const Segment& segment,
            const SegmentFetcher& next, float* scratch, Partials totals) {
  SegmentReader<Stored> reader(kv, segment, next);
  const Partials parts(RowOf(scratch, kTileRows, kSegmentTokens), kv.head_size);
  const auto first_query_from = [&](int64_t position) {
    return static_cast<int>(
        std::clamp<int64_t>((position * run.group_size) - run.first, 0, run.count));
  };
  const int end = first_query_from(segment.start + run.method.num_tokens - 1 + run.rules.window);
  for (int query = first_query_from(segment.start); query < end;) {
    const int height = kAttendTile(reader, segment.start, run, query, end - query, scratch, parts);
    HWY_NAMESPACE::MergePartials(parts, height, totals.From(query));
    query += height;
  }
}

void AttendPlainNumbers(const KvLayer& kv, const QueryRun& run, const Segment& segment,
                        const SegmentFetcher& next, float* scratch, Partials totals) {
  switch (kv.format) {
    case KvFormat::kBf16:
#if HWY_TARGET == HWY_AVX3
      if (run.method.on_amx) {
        Attend<NativePair, amx::kTileRows, AttendTileOnAmx>(kv, run, segment, next, scratch,
                                                            totals);
      } else {
        Attend<NativePair>(kv, run, segment, next, scratch, totals);
      }
      break;
#else
      FailCheck("a bf16 pool is used only with AVX-512 BF16", __FILE__, __LINE__);
#endif
    case KvFormat::kF16:
      Attend<F16>(kv, run, segment, next, scratch, totals);
      break;
    case KvFormat::kF32:
      Attend<float>(kv, run, segment, next, scratch, totals);
      break;
    case KvFormat::kInt8:
    case KvFormat::kFp8:
      FailCheck("codes are widened first", __FILE__, __LINE__);
  }
}

void AttendSegment(const KvLayer& kv, const QueryRun& run, const Segment& segment,
                   const Segment& next, float* scratch, Partials totals) {
  if (!HasCodes(kv.format)) {
    AttendPlainNumbers(kv, run, segment, SegmentFetcher(kv, next), scratch, totals);
    return;
  }
  // A copy would not repay one tile of queries. The bits are the same without it.
  if (kv.format == KvFormat::kInt8 && run.method.wide_format == KvFormat::kF32 &&
      run.count <= kMaxTileRows) {
    Attend<int8_t>(kv, run, segment, SegmentFetcher(kv, next), scratch, totals);
    return;
  }
  const KvLayer wide = {.data = reinterpret_cast<std::byte*>(scratch + kSegmentScratchFloats),
                        .format = run.method.wide_format,
                        .num_kv_heads = 1,
                        .head_size = kv.head_size};
  // Half of the next segment is fetched while the copy is written, and half while it is read.
  SegmentFetcher fetcher(kv, next, /*period=*/2 * static_cast<int>(HeadBytes(wide.format, 1)));
  if (kv.format == KvFormat::kFp8) {
    WidenSegment<KvFormat::kFp8>(kv, segment, fetcher, wide);
  } else {
    WidenSegment<KvFormat::kInt8>(kv, segment, fetcher, wide);
  }
  std::array<BlockId, kSegmentBlocks> blocks;
  for (int i = 0; i < kSegmentBlocks; ++i) blocks[i] = BlockId(i);
  const Segment copy = {segment.start, std::span(blocks).first(segment.blocks.size())};
  AttendPlainNumbers(wide, run, copy, fetcher, scratch, totals);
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
