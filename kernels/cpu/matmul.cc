// A matrix is packed in panels of two vectors' worth of outputs. A panel is [cols, kPanelWidth], so
// a product reads it from start to end, and each lane sums one output along the inputs.
#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/indexing.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

enum class Bf16 : uint16_t {};

constexpr int kPanelWidth = 2 * kLanes;
static_assert(kMatrixRowAlignment % kPanelWidth == 0);

constexpr int kPanelsPerTask = 4;

// Inputs are summed this many at a time and the sums added up, which keeps a panel's part in cache.
constexpr int kMaxDepth = 2048;

// The activations that a thread keeps in its L2 cache while panels stream past.
constexpr int kRowBlockFloats = 56 * 1024;

template <typename Stored>
Stored* PanelOf(const Matrix& matrix, int output) {
  return RowOf(reinterpret_cast<Stored*>(matrix.data), output - (output % kPanelWidth),
               matrix.cols);
}

// Where an output lies across its panel. A bf16 is the top half of a float, so with lane i of both
// vectors in one word, a shift widens one vector and a mask the other.
template <typename Stored>
int PlaceInPanel(int output) {
  const int i = output % kPanelWidth;
  return std::is_same_v<Stored, Bf16> ? (2 * (i % kLanes)) + (i / kLanes) : i;
}

// Vector 0 or 1 of one input's weights in a panel.
template <typename Stored>
HWY_INLINE Vec LoadWeights(const Stored* from, int vector) {
  if constexpr (std::is_same_v<Stored, Bf16>) {
    const auto pairs = hn::LoadU(Words(), reinterpret_cast<const uint32_t*>(from));
    return hn::BitCast(Floats(), vector == 0 ? hn::ShiftLeft<16>(pairs)
                                             : hn::And(pairs, hn::Set(Words(), 0xFFFF0000U)));
  } else {
    return Load(from + (vector * kLanes));
  }
}

// Calls `function` with a value of the type that `dtype` names.
template <typename Function>
void WithStoredType(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::kBf16:
      function(Bf16{});
      break;
    case DType::kF16:
      function(F16{});
      break;
    case DType::kF32:
      function(0.0F);
      break;
  }
}

// Some rows of activations times some consecutive panels, over `depth` inputs.
template <typename Stored>
struct Product {
  const float* x;
  ptrdiff_t x_stride;  // Also the length of a panel.
  const Stored* panel;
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
  const ptrdiff_t stride = product.x_stride;
  const Stored* panel = product.panel;
  Tile<kRows, 2 * kPanels> tile;
  tile.Clear();
  const float* const end = product.x + product.depth;
#pragma GCC unroll 2
  for (const float* x = product.x; x != end; ++x, panel += kPanelWidth) {
    if constexpr (kPanels == 1) {
      PrefetchToL2(ahead.next);
      if constexpr (kPanelWidth * sizeof(Stored) > 64) PrefetchToL2(ahead.next + 64);
      ahead.next += ahead.bytes_per_input;
    }
    tile.AddProducts(x, stride, [&](int v) HWY_ATTR {
      return LoadWeights(RowOf(panel, v / 2 * kPanelWidth, stride), v % 2);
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

// The same for a matrix's last panel, of which `out` has room for only `width` outputs.
template <typename Stored>
void MultiplyRowsNarrow(int num_rows, int width, const Product<Stored>& product, Lookahead ahead) {
  std::array<float, size_t{kMaxTileRows} * kPanelWidth> sums{};
  Product<Stored> wide = product;
  wide.out = sums.data();
  wide.out_stride = kPanelWidth;
  wide.add = false;
  MultiplyRows(num_rows, wide, ahead);
  for (int r = 0; r < num_rows; ++r) {
    float* out = RowOf(product.out, r, product.out_stride);
    const float* row = RowOf(sums.data(), r, kPanelWidth);
    for (int i = 0; i < width; ++i) out[i] = product.add ? out[i] + row[i] : row[i];
  }
}

// All rows times one panel. The tiles are of even height, and each fetches its share of the next
// panel, so that memory is busy for as long as the multipliers are.
template <typename Stored>
void MultiplyPanel(int num_rows, int width, Product<Stored> product) {
  const int num_tiles = CeilDiv(num_rows, kMaxTileRows);
  Lookahead ahead = {.next = reinterpret_cast<const std::byte*>(
                         RowOf(product.panel, kPanelWidth, product.x_stride)),
                     .bytes_per_input = CeilDiv<int>(kPanelWidth * sizeof(Stored), num_tiles)};
  const int min_height = num_rows / num_tiles;
  const int num_taller = num_rows % num_tiles;
  for (int tile = 0; tile < num_tiles; ++tile) {
    const int height = min_height + (tile < num_taller ? 1 : 0);
    if (width >= kPanelWidth) {
      MultiplyRows(height, product, ahead);
    } else {
      MultiplyRowsNarrow(height, width, product, ahead);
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

// Outputs [first, first + count) go to the start of each row of `out`.
template <typename Stored>
void Multiply(FloatTensor x, const Matrix& weight, int first, int count, bool add,
              FloatTensor out) {
  for (int input = 0; input < x.cols; input += kMaxDepth) {
    for (int done = 0; done < count;) {
      const Product<Stored> product = {
          .x = x.data + input,
          .x_stride = x.cols,
          .panel = RowOf(PanelOf<Stored>(weight, first + done), input, kPanelWidth),
          .depth = std::min(kMaxDepth, x.cols - input),
          .out = out.data + done,
          .out_stride = out.cols,
          .add = add || input > 0};
      done += kPanelWidth * MultiplyNextPanels(x.rows, count - done, product);
    }
  }
}

void MultiplySlice(FloatTensor x, const Matrix& weight, int first, int count, bool add,
                   FloatTensor out) {
  WithStoredType(weight.dtype, [&]<typename Stored>(Stored) {
    Multiply<Stored>(x, weight, first, count, add, out);
  });
  if (weight.row_factors == nullptr) return;
  for (int row = 0; row < x.rows; ++row) {
    for (int i = 0; i < count; ++i) RowOf(out, row)[i] *= weight.row_factors[first + i];
  }
}

void FillWithBias(std::span<const float> bias, FloatTensor out) {
  for (int row = 0; row < out.rows; ++row) std::ranges::copy(bias, RowOf(out, row));
}

template <typename Stored>
void PackRow(const std::byte* from, int row, const Matrix& matrix) {
  Stored* to = PanelOf<Stored>(matrix, row) + PlaceInPanel<Stored>(row);
  const int cols = matrix.cols;
  for (int col = 0; col < cols; ++col) {
    std::memcpy(RowOf(to, col, kPanelWidth), RowOf(from, col, sizeof(Stored)), sizeof(Stored));
  }
}

// Adds the row, times `scale`, to `sums`.
template <typename Stored>
void AddRow(const Matrix& matrix, int row, float scale, float* sums) {
  const Stored* panel = PanelOf<Stored>(matrix, row);
  for (int col = 0; col < matrix.cols; ++col) {
    const Vec weights = LoadWeights(RowOf(panel, col, kPanelWidth), row / kLanes % 2);
    sums[col] += hn::ExtractLane(weights, row % kLanes) * scale;
  }
}

void PackRows(Workspace& workspace, std::span<const std::byte> rows, int first_row,
              const Matrix& matrix) {
  const int row_bytes = matrix.cols * BytesOf(matrix.dtype);
  WithStoredType(matrix.dtype, [&]<typename Stored>(Stored) {
    workspace.ForEachRow(static_cast<int>(rows.size() / row_bytes), matrix.cols, [&](int row) {
      PackRow<Stored>(RowOf(rows.data(), row, row_bytes), first_row + row, matrix);
    });
  });
}

void Embed(Workspace& workspace, const Matrix& table, TokenRange own,
           std::span<const TokenId> tokens, float scale, FloatTensor out) {
  WithStoredType(table.dtype, [&]<typename Stored>(Stored) {
    workspace.ForEachRow(static_cast<int>(tokens.size()), table.cols, [&](int row) {
      std::fill_n(RowOf(out, row), out.cols, -0.0F);  // Adding to this keeps even a zero's sign.
      if (!own.Contains(tokens[row])) return;
      AddRow<Stored>(table, tokens[row] - own.first, scale, RowOf(out, row));
    });
  });
}

void AddPositions(Workspace& workspace, Batch batch, const Matrix& table, FloatTensor residual) {
  WithStoredType(table.dtype, [&]<typename Stored>(Stored) {
    workspace.ForEachRow(residual.rows, table.cols, [&](int row) {
      AddRow<Stored>(table, PositionOf(SequenceOf(batch, row), row), 1, RowOf(residual, row));
    });
  });
}

void MatMul(Workspace& workspace, FloatTensor x, const Matrix& weight, std::span<const float> bias,
            FloatTensor out) {
  if (x.rows == 0) return;
  const int num_blocks = CeilDiv(x.rows, kRowBlockFloats / std::clamp(x.cols, 256, kMaxDepth));
  const int block_rows = RoundUp(CeilDiv(x.rows, num_blocks), kMaxTileRows);
  // A small product has few tasks, so slices are cut to give every thread as many.
  const int64_t num_panels = CeilDiv(weight.rows, kPanelWidth);
  const int num_slices = std::min<int>(
      num_panels, RoundUp(CeilDiv<int>(num_panels, kPanelsPerTask), workspace.num_threads()));
  const auto start_of = [&](int slice) {
    return std::min<int>(weight.rows, slice * num_panels / num_slices * kPanelWidth);
  };
  workspace.ParallelFor(CeilDiv(x.rows, block_rows) * num_slices, [&](int task, int /*thread*/) {
    const int first_row = task / num_slices * block_rows;
    const int num_rows = std::min(block_rows, x.rows - first_row);
    const int first = start_of(task % num_slices);
    const int count = start_of((task % num_slices) + 1) - first;
    const FloatTensor slice = {
        .data = RowOf(out, first_row) + first, .rows = num_rows, .cols = out.cols};
    if (!bias.empty()) FillWithBias(bias.subspan(first, count), slice);
    MultiplySlice(x.Rows(first_row, num_rows), weight, first, count,
                  /*add=*/!bias.empty(), slice);
  });
}

void MatMulSlice(FloatTensor x, const Matrix& weight, int first_output, int num_outputs,
                 FloatTensor out) {
  MultiplySlice(x, weight, first_output, num_outputs, /*add=*/false, out);
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(PackRows);
HWY_EXPORT(Embed);
HWY_EXPORT(AddPositions);
HWY_EXPORT(MatMul);
HWY_EXPORT(MatMulSlice);

void PackRows(Workspace& workspace, std::span<const std::byte> rows, int first_row,
              const Matrix& matrix) {
  HWY_DYNAMIC_DISPATCH(PackRows)(workspace, rows, first_row, matrix);
}

void Embed(Workspace& workspace, const Matrix& table, TokenRange own,
           std::span<const TokenId> tokens, float scale, FloatTensor out) {
  HWY_DYNAMIC_DISPATCH(Embed)(workspace, table, own, tokens, scale, out);
}

void AddPositions(Workspace& workspace, Batch batch, const Matrix& table, FloatTensor residual) {
  HWY_DYNAMIC_DISPATCH(AddPositions)(workspace, batch, table, residual);
}

void MatMul(Workspace& workspace, FloatTensor x, const Matrix& weight, std::span<const float> bias,
            FloatTensor out) {
  HWY_DYNAMIC_DISPATCH(MatMul)(workspace, x, weight, bias, out);
}

void MatMulSlice(FloatTensor x, const Matrix& weight, int first_output, int num_outputs,
                 FloatTensor out) {
  HWY_DYNAMIC_DISPATCH(MatMulSlice)(x, weight, first_output, num_outputs, out);
}

}  // namespace cistern::cpu
#endif
