// Attention over one segment on Intel's matrix unit, for AVX-512 alone. A bf16 pool's pairs are
// already in the order of its tiles.
//
// A weight of zero would not hide a NaN in a token that a query does not see. So the unit weighs
// only the blocks that a query sees whole, and vectors add the tokens at either end. Which those
// are depends on nothing but the query's position, so its bits are the same in any batch.
#if defined(CISTERN_KERNELS_CPU_AMX_ATTENTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_AMX_ATTENTION_INL_H_
#undef CISTERN_KERNELS_CPU_AMX_ATTENTION_INL_H_
#else
#define CISTERN_KERNELS_CPU_AMX_ATTENTION_INL_H_
#endif

#include <algorithm>
#include <array>

#include "kernels/cpu/amx_tiles.h"
#include "kernels/cpu/attention/attention_steps-inl.h"
#include "kernels/cpu/matmul/matrix_kernel.h"

#if HWY_TARGET == HWY_AVX3

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

using PairReader = SegmentReader<NativePair>;

static_assert(amx::kTileRows * (kSegmentTokens + Partials::FloatsEach(kMaxAmxHeadSize)) <=
              kSegmentScratchFloats);
static_assert(kBlockSize == amx::kTileCols && kAmxStepInputs == 2 * amx::kTileCols);

// Tiles 0 to 3 hold sums. The pool's numbers take two tiles in turn, so that one loads while the
// other is multiplied.
inline constexpr int kSumTiles = 4;
inline constexpr int kLeftTile = 4;
inline constexpr int kPoolTiles = 6;
inline constexpr int kScoreRowBytes = kSegmentTokens * sizeof(float);

// Calls body.operator()<tile>() for each of the first kCount tiles.
template <int kCount, typename Body>
HWY_INLINE void ForEachTile(const Body& body) {
  if constexpr (kCount > 0) {
    ForEachTile<kCount - 1>(body);
    body.template operator()<kCount - 1>();
  }
}

// Adds the left tile times the `kRows` rows at `from` to a tile of sums.
template <int kSums, int kRows>
HWY_INLINE void AddPoolProduct(PairReader& segment, const NativePair* from,
                               ptrdiff_t stride_bytes) {
  constexpr int kRight = kPoolTiles + (kSums % 2);
  amx::Load<kRight>(from, stride_bytes);
  amx::AddProduct<kSums, kLeftTile, kRight>();
  for (int row = 0; row < kRows; row += 4) segment.FetchAhead<4>(0);
}

// Scores at least the keys of `tokens`. `queries` is [count, head_size / 2] pairs.
inline void ScoreKeysOnAmx(PairReader& segment, const float* queries, int count, Tokens tokens,
                           float* scores) {
  const int num_pairs = segment.head_size() / 2;
  constexpr int kKeyRows = amx::kTileCols;
  const amx::TileShapes shapes({count, count, count, count, count, 0, kKeyRows, kKeyRows});
  for (int block = tokens.first / kBlockSize / kSumTiles * kSumTiles;
       block * kBlockSize < tokens.end; block += kSumTiles) {
    ForEachTile<kSumTiles>([]<int kTile>() HWY_ATTR { amx::Clear<kTile>(); });
    for (int pair = 0; pair < num_pairs; pair += kKeyRows) {
      amx::Load<kLeftTile>(queries + pair, num_pairs * sizeof(float));
      ForEachTile<kSumTiles>([&]<int kTile>() HWY_ATTR {
        const NativePair* keys = RowOf(segment.Keys(block + kTile), pair, kBlockSize);
        AddPoolProduct<kTile, kKeyRows>(segment, keys, amx::kTileRowBytes);
      });
    }
    ForEachTile<kSumTiles>([&]<int kTile>() HWY_ATTR {
      amx::Store<kTile>(RowOf(scores, block + kTile, kBlockSize), kScoreRowBytes);
    });
  }
}

// Sums kTiles tiles of columns of the values of `whole`, which is whole blocks.
template <int kTiles>
void WeighColumnsOnAmx(PairReader& segment, const float* weights, Tokens whole, int column,
                       Partials out) {
  constexpr int kPairs = PairReader::kValueRows;
  ForEachTile<kTiles>([]<int kTile>() HWY_ATTR { amx::Clear<kTile>(); });
  for (int block = whole.first / kBlockSize; block < whole.end / kBlockSize; ++block) {
    amx::Load<kLeftTile>(RowOf(weights, block, kPairs), kScoreRowBytes);
    ForEachTile<kTiles>([&]<int kTile>() HWY_ATTR {
      const NativePair* values = RowOf(segment.Values(block) + column, kTile, amx::kTileCols);
      AddPoolProduct<kTile, kPairs>(segment, values, segment.head_size() * sizeof(NativePair));
    });
  }
  ForEachTile<kTiles>([&]<int kTile>() HWY_ATTR {
    amx::Store<kTile>(RowOf(out.values(0) + column, kTile, amx::kTileCols),
                      out.stride() * sizeof(float));
  });
}

inline void WeighValuesOnAmx(PairReader& segment, const float* weights, int count, Tokens whole,
                             Partials out) {
  constexpr int kPairs = PairReader::kValueRows;
  amx::TileWidths widths = amx::kFullWidths;
  widths[kLeftTile] = kPairs;
  const amx::TileShapes shapes({count, count, count, count, count, 0, kPairs, kPairs}, widths);
  constexpr int kColumns = kSumTiles * amx::kTileCols;
  int column = 0;
  for (; column + kColumns <= segment.head_size(); column += kColumns) {
    WeighColumnsOnAmx<kSumTiles>(segment, weights, whole, column, out);
  }
  if (column < segment.head_size()) WeighColumnsOnAmx<2>(segment, weights, whole, column, out);
}

inline Tokens WholeBlocksOf(Tokens tokens) {
  const int first = RoundUp(tokens.first, kBlockSize);
  return {first, std::max(first, tokens.end / kBlockSize * kBlockSize)};
}

// Takes up to `num_queries` of the run's queries from `query` on, for as long as they see the same
// whole blocks of the segment at `start`. Returns how many that was.
inline int AttendTileOnAmx(PairReader& segment, int start, const QueryRun& run, int query,
                           int num_queries, float* scores, Partials out) {
  const Tokens whole = WholeBlocksOf(SeenBy(run, query, start));
  std::array<Tokens, amx::kTileRows> seen;
  int count = 0;
  for (; count < std::min(num_queries, amx::kTileRows); ++count) {
    seen[count] = SeenBy(run, query + count, start);
    const Tokens own = WholeBlocksOf(seen[count]);
    if (own.first != whole.first || own.end != whole.end) break;
  }
  ScoreKeysOnAmx(segment, RoundQueries<NativePair>(run, query, count, out), count,
                 {seen[0].first, seen[count - 1].end}, scores);
  for (int r = 0; r < count; ++r) {
    MakeWeights<NativePair>(run, query + r, start, seen[r], RowOf(scores, r, kSegmentTokens),
                            out.From(r));
  }
  WeighValuesOnAmx(segment, scores, count, whole, out);
  for (int r = 0; r < count; ++r) {
    for (const Tokens rest : {Tokens{seen[r].first, std::min(seen[r].end, whole.first)},
                              Tokens{whole.end, seen[r].end}}) {
      if (rest.first >= rest.end) continue;
      WeighValues<1>(segment, RowOf(scores, r, kSegmentTokens), rest, /*resume=*/true, out.From(r));
    }
  }
  return count;
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // HWY_TARGET == HWY_AVX3

#endif
