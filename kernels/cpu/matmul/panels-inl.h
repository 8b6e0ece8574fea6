// Matrix products on vector registers. A matrix is packed in panels of two vectors' worth of
// outputs. A panel is [inputs, kPanelWidth], so a product reads it from start to end, and each lane
// sums one output along the inputs.
#if defined(CISTERN_KERNELS_CPU_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_PANELS_INL_H_
#undef CISTERN_KERNELS_CPU_PANELS_INL_H_
#else
#define CISTERN_KERNELS_CPU_PANELS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "common/model/buffer_sizes.h"
#include "hwy/cache_control.h"
#include "kernels/cpu/indexing.h"
#include "kernels/cpu/matmul/matrix_kernel.h"
#include "kernels/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

inline constexpr int kPanelWidth = 2 * kLanes;
static_assert(kMatrixRowAlignment % kPanelWidth == 0);

inline constexpr int kPanelsPerTask = 4;

// Inputs are summed this many at a time and the sums added up, which keeps a panel's part in cache.
inline constexpr int kMaxDepth = 2048;

// The activations that a thread keeps in its L2 cache while panels stream past.
inline constexpr int kRowBlockFloats = 56 * 1024;

// How far ahead of itself a tile of pairs fetches, when it is the only one of its panel.
inline constexpr int kLookaheadBytes = 2048;

// A row's length in units of Stored, which holds one weight or two.
template <typename Stored>
int RowLength(const Matrix& matrix) {
  return matrix.cols / kNumbersIn<Stored>;
}

template <typename Stored>
Stored* PanelOf(const Matrix& matrix, int output) {
  return RowOf(reinterpret_cast<Stored*>(matrix.data), output - (output % kPanelWidth),
               RowLength<Stored>(matrix));
}

// Where an output lies across its panel. A bf16 is the top half of a float, so with lane i of both
// vectors in one word, a shift widens one vector and a mask the other.
template <typename Stored>
int PlaceInPanel(int output) {
  const int i = output % kPanelWidth;
  return std::is_same_v<Stored, Bf16> ? (2 * (i % kLanes)) + (i / kLanes) : i;
}

// A vector of 128-bit blocks, each from `col` of another row: `rows[0]`, `rows[kStep]` and so on.
template <int kStep, typename Tag>
HWY_INLINE hn::Vec<Tag> LoadBlocks(Tag tag, const hn::TFromD<Tag>* const* rows, int col) {
  constexpr int kCount = hn::MaxLanes(Tag());
  if constexpr (kCount == kStep) {
    return hn::LoadU(tag, rows[0] + col);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, LoadBlocks<kStep>(half, rows + (kCount / 2), col),
                       LoadBlocks<kStep>(half, rows, col));
  }
}

// Transposes a whole panel's rows into it, by squares of 128 bits a side, one in each block of the
// vectors. Returns how many columns that covers. The stores bypass the cache, so that the panel's
// old contents are never read.
template <typename Stored>
int PackSquares(const Stored* rows, int cols, Stored* panel) {
  using Bits = hwy::UnsignedFromSize<sizeof(Stored)>;
  const hn::ScalableTag<Bits> tag;
  constexpr int kSide = 16 / sizeof(Bits);
  constexpr int kPlaces = hn::MaxLanes(tag);
  using Squares = hn::Vec<decltype(tag)>[kSide];

  std::array<const Bits*, kPanelWidth> row_at{};
  for (int row = 0; row < kPanelWidth; ++row) {
    row_at[PlaceInPanel<Stored>(row)] = reinterpret_cast<const Bits*>(RowOf(rows, row, cols));
  }
  int col = 0;
  for (; col + kSide <= cols; col += kSide) {
    for (int place = 0; place < kPanelWidth; place += kPlaces) {
      Squares squares;
      CISTERN_UNROLL for (int i = 0; i < kSide; ++i) {
        squares[i] = LoadBlocks<kSide>(tag, &row_at[place + i], col);
      }
      // Each interleaving of the two halves moves one bit of the row's index into the column's.
      CISTERN_UNROLL for (int bit = 1; bit < kSide; bit *= 2) {
        Squares old;
        CISTERN_UNROLL for (int i = 0; i < kSide; ++i) old[i] = squares[i];
        CISTERN_UNROLL for (int i = 0; i < kSide; i += 2) {
          squares[i] = hn::InterleaveLower(tag, old[i / 2], old[(i + kSide) / 2]);
          squares[i + 1] = hn::InterleaveUpper(tag, old[i / 2], old[(i + kSide) / 2]);
        }
      }
      CISTERN_UNROLL for (int i = 0; i < kSide; ++i) {
        hn::Stream(squares[i], tag,
                   reinterpret_cast<Bits*>(RowOf(panel, col + i, kPanelWidth) + place));
      }
    }
  }
  hwy::FlushStream();
  return col;
}

// As MatrixKernel::PackRows.
template <typename Stored>
void PackPanelRows(const std::byte* from, int first_row, int num_rows, const Matrix& matrix) {
  const int cols = RowLength<Stored>(matrix);
  const auto* rows = reinterpret_cast<const Stored*>(from);
  Stored* panel = PanelOf<Stored>(matrix, first_row);
  const int num_done = num_rows == kPanelWidth ? PackSquares(rows, cols, panel) : 0;
  for (int i = 0; i < num_rows; ++i) {
    Stored* to = panel + PlaceInPanel<Stored>(first_row + i);
    for (int col = num_done; col < cols; ++col) {
      std::memcpy(RowOf(to, col, kPanelWidth), RowOf(rows, i, cols) + col, sizeof(Stored));
    }
  }
}

// Vector 0 or 1 of one input's weights in a panel.
template <typename Stored>
HWY_INLINE Vec LoadWeights(const Stored* from, int vector) {
  if constexpr (std::is_same_v<Stored, Bf16>) {
    const Vec both = Load(reinterpret_cast<const PortablePair*>(from));
    return vector == 0 ? LowBf16(both) : HighBf16(both);
  } else {
    return Load(from + (vector * kLanes));
  }
}

// Some rows of activations times some consecutive panels, over `depth` inputs or pairs of them.
template <typename Stored>
struct Product {
  const float* x;
  ptrdiff_t x_stride;
  const Stored* panel;
  ptrdiff_t panel_stride;
  int depth;
  float* out;
  ptrdiff_t out_stride;
  bool add;
};

// Weights to fetch into cache during a tile of one panel, a little with each input.
struct Lookahead {
  const std::byte* next = nullptr;
  ptrdiff_t bytes_per_input = 0;
};

template <int kRows, int kPanels, typename Stored>
HWY_NOINLINE void MultiplyTile(const Product<Stored>& product, Lookahead ahead = {}) {
  const ptrdiff_t x_stride = product.x_stride;
  const ptrdiff_t panel_stride = product.panel_stride;
  const Stored* panel = product.panel;
  Tile<kRows, 2 * kPanels, UnitOf<Stored>> tile;
  tile.Clear();
  const float* const end = product.x + product.depth;
#pragma GCC unroll 2
  for (const float* x = product.x; x != end; ++x, panel += kPanelWidth) {
    if constexpr (kPanels == 1) {
      PrefetchToL2(ahead.next);
      if constexpr (kPanelWidth * sizeof(Stored) > 64) PrefetchToL2(ahead.next + 64);
      ahead.next += ahead.bytes_per_input;
    }
    tile.AddProducts(x, x_stride, [&](int v) HWY_ATTR {
      return LoadWeights(RowOf(panel, v / 2, panel_stride), v % 2);
    });
  }
  tile.Write(product.out, product.out_stride, product.add);
}

template <int kRows = kMaxTileRows, typename Stored>
HWY_INLINE void MultiplyRows(int num_rows, const Product<Stored>& product, Lookahead ahead) {
  if (num_rows == kRows) {
    MultiplyTile<kRows, 1>(product, ahead);
  } else if constexpr (kRows > 1) {
    MultiplyRows<kRows - 1>(num_rows, product, ahead);
  }
}

// Has `multiply` compute a tile of a matrix's last panel, where `out` has only `width` outputs
// left.
template <int kMaxRows, typename AnyProduct, typename Multiply>
HWY_NOINLINE void WriteNarrow(int num_rows, int width, const AnyProduct& product,
                              const Multiply& multiply) {
  std::array<float, size_t{kMaxRows} * kPanelWidth> sums{};
  AnyProduct wide = product;
  wide.out = sums.data();
  wide.out_stride = kPanelWidth;
  wide.add = false;
  multiply(wide);
  for (int r = 0; r < num_rows; ++r) {
    float* out = RowOf(product.out, r, product.out_stride);
    const float* row = RowOf(sums.data(), r, kPanelWidth);
    for (int i = 0; i < width; ++i) out[i] = product.add ? out[i] + row[i] : row[i];
  }
}

// Full tiles are the fastest, but the last needs enough sums to hide their latency.
inline int NextTileHeight(int rows_left) {
  constexpr int kMinRows = 4;
  if (rows_left <= kMaxTileRows) return rows_left;
  return std::min(kMaxTileRows, rows_left - kMinRows);
}

// All rows times one panel. Each tile fetches its share of the next panel, so that memory is busy
// for as long as the multipliers are. Inlining spares a copy of `product`, which would wait for the
// last panel's results to be stored.
template <typename Stored>
HWY_INLINE void MultiplyPanel(int num_rows, int width, Product<Stored> product) {
  const int num_tiles = CeilDiv(num_rows, kMaxTileRows);
  Lookahead ahead = {
      .next = reinterpret_cast<const std::byte*>(product.panel + product.panel_stride),
      .bytes_per_input = CeilDiv<int>(kPanelWidth * sizeof(Stored), num_tiles)};
  if (IsPair<Stored> && num_tiles == 1) {
    // One tile of pairs outruns memory, so it would wait for its own panel and the next at once.
    ahead.next = reinterpret_cast<const std::byte*>(product.panel) + kLookaheadBytes;
  }
  while (num_rows > 0) {
    const int height = NextTileHeight(num_rows);
    num_rows -= height;
    if (width >= kPanelWidth) {
      MultiplyRows(height, product, ahead);
    } else {
      WriteNarrow<kMaxTileRows>(height, width, product, [=](const Product<Stored>& wide) HWY_ATTR {
        MultiplyRows(height, wide, ahead);
      });
    }
    product.x += height * product.x_stride;
    product.out += height * product.out_stride;
    ahead.next += product.depth * ahead.bytes_per_input;
  }
}

// Multiplies all rows by the first panels of `num_outputs`, and returns how many it took. One or
// two rows take several, for more independent sums, and because the hardware fetches several
// streams from memory faster than one.
template <typename Stored>
int MultiplyNextPanels(int num_rows, int num_outputs, const Product<Stored>& product) {
  const int most = num_rows == 1 ? kPanelsPerTask : num_rows == 2 ? 2 : 1;
  const int num_panels = std::clamp(num_outputs / kPanelWidth, 1, most);
  if (num_panels == 1) {
    MultiplyPanel(num_rows, num_outputs, product);
  } else if (num_rows == 2) {
    MultiplyTile<2, 2>(product);
  } else if (num_panels == 2) {
    MultiplyTile<1, 2>(product);
  } else if (num_panels == 3) {
    MultiplyTile<1, 3>(product);
  } else {
    MultiplyTile<1, kPanelsPerTask>(product);
  }
  return num_panels;
}

// Multiplies all of the slice's panels, from `input` on, by `x`: `depth` floats or pairs a row.
template <typename Stored>
void MultiplyPanels(const ProductSlice& slice, const Matrix& weight, int input, FloatTensor x,
                    int depth) {
  for (int done = 0; done < slice.num_outputs;) {
    const Stored* panel = PanelOf<Stored>(weight, slice.first_output + done);
    const Product<Stored> product = {
        .x = x.data,
        .x_stride = x.cols,
        .panel = RowOf(panel, input / kNumbersIn<Stored>, kPanelWidth),
        .panel_stride = ptrdiff_t{kPanelWidth} * RowLength<Stored>(weight),
        .depth = depth,
        .out = slice.out.data + done,
        .out_stride = slice.out.cols,
        .add = slice.add || input > 0};
    if constexpr (IsPair<Stored>) {
      // Even one row of pairs is fastest a panel at a time.
      MultiplyPanel(x.rows, slice.num_outputs - done, product);
      done += kPanelWidth;
    } else {
      done += kPanelWidth * MultiplyNextPanels(x.rows, slice.num_outputs - done, product);
    }
  }
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
