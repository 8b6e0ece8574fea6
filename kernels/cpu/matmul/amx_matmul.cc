// Products on Intel's matrix unit, which multiplies only bf16 numbers. An activation is rounded to
// one such term, or cut into three that add up to it exactly. With three, the result is as accurate
// as on vectors of f32, except that subnormal numbers count as zero.
//
// A matrix is packed in panels of 32 outputs, and a panel in steps of 32 inputs. A step is two
// tiles of 16 outputs. In a tile, word [i, output] pairs the weights of the step's inputs i and i
// + 16.
#include "kernels/cpu/amx_tiles.h"
#include "kernels/cpu/matmul/matrix_kernel.h"

#ifdef CISTERN_AMX_TARGET

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "common/model/buffer_sizes.h"
#include "kernels/cpu/indexing.h"

namespace cistern::cpu {
namespace {

constexpr int kHalfStep = kAmxStepInputs / 2;
constexpr int kPanelWidth = 2 * amx::kTileCols;
constexpr int kStepBytes = 2 * amx::kTileBytes;
static_assert(kHalfStep == amx::kTileCols && kMatrixRowAlignment % kPanelWidth == 0);

// Rows are taken in groups of up to two tiles: the top and the bottom.
constexpr int kMaxGroupRows = 2 * amx::kTileRows;
constexpr int kExactTerms = 3;
static_assert(kMaxGroupRows * kExactTerms * amx::kTileRowBytes <= kMinProductScratchBytes);

// A pass over some of the inputs keeps its terms and its weights in the L2 cache.
constexpr size_t kMaxTermBytes = 192 * kKiB;

// What the tiles hold.
constexpr int kTopSums = 0;     // Two tiles: left and right.
constexpr int kBottomSums = 2;  // Likewise.
constexpr int kTopTerms = 4;
constexpr int kBottomTerms = 5;
constexpr int kWeights = 6;  // Two tiles.

// One row of a tile.
using Floats [[gnu::vector_size(amx::kTileRowBytes)]] = float;
using Words [[gnu::vector_size(amx::kTileRowBytes)]] = uint32_t;

std::byte* StepOf(const Matrix& matrix, int output, int input) {
  const ptrdiff_t panel = output / kPanelWidth;
  const ptrdiff_t step = (panel * (matrix.cols / kAmxStepInputs)) + (input / kAmxStepInputs);
  return RowOf(matrix.data, step, kStepBytes);
}

// Calls visit(input, its weight's address) for each input of one output.
template <typename Visit>
void ForEachWeight(const Matrix& matrix, int output, const Visit& visit) {
  const int tile = output % kPanelWidth / amx::kTileCols;
  std::byte* column = RowOf(RowOf(StepOf(matrix, output, 0), tile, amx::kTileBytes),
                            output % amx::kTileCols, sizeof(uint32_t));
  for (int first = 0, end = matrix.cols; first < end; first += kAmxStepInputs) {
    for (int i = 0; i < kHalfStep; ++i) {
      std::byte* pair = RowOf(column, i, amx::kTileRowBytes);
      visit(first + i, pair);
      visit(first + i + kHalfStep, pair + sizeof(uint16_t));
    }
    column += kStepBytes;
  }
}

// Makes the top half of each number its nearest bf16, ties to even. A NaN stays one.
CISTERN_AMX_TARGET inline void RoundTopHalves(Floats& numbers) {
  const auto bits = reinterpret_cast<Words>(numbers);
  const Words rounded = bits + 0x7FFFU + ((bits >> 16U) & 1U);
  numbers = reinterpret_cast<Floats>((bits << 1U) > 0xFF000000U ? bits | 0x00400000U : rounded);
}

// Writes [steps, terms, rows]. Each term takes the top 8 bits of what those before it left.
template <int kTerms>
CISTERN_AMX_TARGET void CutIntoTerms(FloatTensor x, int first_input, int num_steps,
                                     std::byte* terms) {
  constexpr uint32_t kTopHalf = 0xFFFF0000;
  for (int row = 0; row < x.rows; ++row) {
    const float* from = RowOf(x, row) + first_input;
    std::byte* to = RowOf(terms, row, sizeof(Words));
    for (int step = 0; step < num_steps; ++step, from += kAmxStepInputs) {
      Floats first;
      Floats second;
      std::memcpy(&first, from, sizeof(first));
      std::memcpy(&second, from + kHalfStep, sizeof(second));
      if constexpr (kTerms == 1) {
        RoundTopHalves(first);
        RoundTopHalves(second);
      }
      for (int term = 0; term < kTerms; ++term, to += x.rows * sizeof(Words)) {
        const Words first_term = reinterpret_cast<Words>(first) & kTopHalf;
        const Words second_term = reinterpret_cast<Words>(second) & kTopHalf;
        const Words pairs = (first_term >> 16) | second_term;
        std::memcpy(to, &pairs, sizeof(pairs));
        first -= reinterpret_cast<Floats>(first_term);
        second -= reinterpret_cast<Floats>(second_term);
      }
    }
  }
}

// Memory is fastest when a few pages at a time are each read from start to end. So each step in a
// run of pages fetches a piece of every page in the next run.
[[gnu::always_inline]] inline void FetchAhead(const std::byte* step) {
  constexpr int kLine = 64;
  constexpr int kPage = 4096;
  constexpr int kPages = 4;
  constexpr int kPiece = kStepBytes / kPages;
  const size_t place = reinterpret_cast<uintptr_t>(step) % (kPages * kPage);
  const std::byte* piece = step - place + (kPages * kPage) + (place / kStepBytes * kPiece);
  for (int line = 0; line < kPiece; line += kLine) {
#pragma GCC unroll 8
    for (int page = 0; page < kPages; ++page) {
      __builtin_prefetch(piece + (page * kPage) + line, /*rw=*/0, /*locality=*/2);
    }
  }
}

// A group of rows times one panel, over some steps.
struct Product {
  int num_rows;
  int num_steps;
  const std::byte* terms;
  const std::byte* weights;
  bool weights_are_cached;
  FloatTensor out;
  bool add;
};

template <int kSums>
void BeginSums(bool add, const float* from, ptrdiff_t stride) {
  if (add) {
    amx::Load<kSums>(from, stride * sizeof(float));
    amx::Load<kSums + 1>(from + amx::kTileCols, stride * sizeof(float));
  } else {
    amx::Clear<kSums>();
    amx::Clear<kSums + 1>();
  }
}

template <int kSums, int kTerm>
void AddTerm(const std::byte* term) {
  amx::Load<kTerm>(term);
  amx::AddProduct<kSums, kTerm, kWeights>();
  amx::AddProduct<kSums + 1, kTerm, kWeights + 1>();
}

template <int kSums>
void StoreSums(float* to, ptrdiff_t stride) {
  amx::Store<kSums>(to, stride * sizeof(float));
  amx::Store<kSums + 1>(to + amx::kTileCols, stride * sizeof(float));
}

template <int kTerms>
void MultiplyPanel(Product product) {
  const FloatTensor out = product.out;
  const int term_bytes = product.num_rows * amx::kTileRowBytes;
  const bool has_bottom = product.num_rows > amx::kTileRows;
  BeginSums<kTopSums>(product.add, out.data, out.cols);
  if (has_bottom) BeginSums<kBottomSums>(product.add, RowOf(out, amx::kTileRows), out.cols);
  for (int step = 0; step < product.num_steps; ++step, product.weights += kStepBytes) {
    amx::Stream<kWeights>(product.weights);
    amx::Stream<kWeights + 1>(product.weights + amx::kTileBytes);
    for (int term = 0; term < kTerms; ++term, product.terms += term_bytes) {
      AddTerm<kTopSums, kTopTerms>(product.terms);
      if (has_bottom) AddTerm<kBottomSums, kBottomTerms>(product.terms + amx::kTileBytes);
    }
    if (!product.weights_are_cached) FetchAhead(product.weights);
  }
  StoreSums<kTopSums>(out.data, out.cols);
  if (has_bottom) StoreSums<kBottomSums>(RowOf(out, amx::kTileRows), out.cols);
}

// The same for a matrix's last panel, where `out` has only `width` outputs left.
template <int kTerms>
void MultiplyNarrowPanel(int width, const Product& product) {
  std::array<float, size_t{kMaxGroupRows} * kPanelWidth> sums{};
  Product wide = product;
  wide.out = {.data = sums.data(), .rows = product.num_rows, .cols = kPanelWidth};
  const auto copy = [&](FloatTensor from, FloatTensor to) {
    for (int r = 0; r < product.num_rows; ++r) std::copy_n(RowOf(from, r), width, RowOf(to, r));
  };
  if (product.add) copy(product.out, wide.out);
  MultiplyPanel<kTerms>(wide);
  copy(wide.out, product.out);
}

// The group at `row` times all of the slice's panels, over the steps from `input` on.
template <int kTerms>
void MultiplyGroup(const ProductSlice& slice, const Matrix& weight, int row, int input,
                   int num_steps, std::byte* terms) {
  const int num_rows = std::min(kMaxGroupRows, slice.x.rows - row);
  const int top = std::min(num_rows, amx::kTileRows);
  const int bottom = num_rows - top;
  const amx::TileShapes shapes({top, top, bottom, bottom, top, bottom, kHalfStep, kHalfStep});
  CutIntoTerms<kTerms>(slice.x.Rows(row, num_rows), input, num_steps, terms);
  for (int done = 0; done < slice.num_outputs; done += kPanelWidth) {
    const Product product = {.num_rows = num_rows,
                             .num_steps = num_steps,
                             .terms = terms,
                             .weights = StepOf(weight, slice.first_output + done, input),
                             .weights_are_cached = row > 0,
                             .out = {RowOf(slice.out, row) + done, num_rows, slice.out.cols},
                             .add = slice.add || input > 0};
    if (const int width = slice.num_outputs - done; width < kPanelWidth) {
      MultiplyNarrowPanel<kTerms>(width, product);
    } else {
      MultiplyPanel<kTerms>(product);
    }
  }
}

template <int kTerms>
class Amx final : public MatrixKernel {
 public:
  const char* Name() const override { return "AMX"; }

  void PackRows(const std::byte* from, int first_row, int num_rows,
                const Matrix& matrix) const override {
    for (int i = 0; i < num_rows; ++i) {
      const std::byte* row = RowOf(from, i, matrix.cols * sizeof(uint16_t));
      ForEachWeight(matrix, first_row + i, [&](int input, std::byte* weight) {
        std::memcpy(weight, RowOf(row, input, sizeof(uint16_t)), sizeof(uint16_t));
      });
    }
  }

  void AddRow(const Matrix& matrix, int row, float scale, float* sums) const override {
    ForEachWeight(matrix, row, [&](int input, const std::byte* weight) {
      uint16_t bits = 0;
      std::memcpy(&bits, weight, sizeof(bits));
      sums[input] += std::bit_cast<float>(uint32_t{bits} << 16U) * scale;
    });
  }

  // Enough panels to repay cutting the rows into terms, and few enough to stay in the L2 cache.
  TaskShape BestTask(const Matrix& /*weight*/, int /*num_rows*/) const override {
    return {.max_rows = 8 * kMaxGroupRows,
            .row_multiple = kMaxGroupRows,
            .num_panels = 16,
            .panel_width = kPanelWidth};
  }

  // Sums are kept in `out` between passes with no rounding, so a pass's depth changes no bits.
  void Multiply(const ProductSlice& slice, const Matrix& weight,
                std::span<float> scratch) const override {
    const size_t step_bytes = sizeof(Words) * kTerms * std::min(slice.x.rows, kMaxGroupRows);
    const int num_steps = weight.cols / kAmxStepInputs;
    const int num_passes =
        CeilDiv<int>(num_steps, std::min(kMaxTermBytes, scratch.size_bytes()) / step_bytes);
    const int pass_steps = CeilDiv(num_steps, num_passes);
    for (int step = 0; step < num_steps; step += pass_steps) {
      for (int row = 0; row < slice.x.rows; row += kMaxGroupRows) {
        MultiplyGroup<kTerms>(slice, weight, row, step * kAmxStepInputs,
                              std::min(pass_steps, num_steps - step),
                              std::as_writable_bytes(scratch).data());
      }
    }
  }
};

}  // namespace

const MatrixKernel* AmxKernel(bool round_to_bf16) {
  static constexpr Amx<kExactTerms> exact;
  static constexpr Amx<1> rounding;
  const bool has_avx512 = VectorLanes() == amx::kTileCols;
  if (!has_avx512 || !amx::AskForTiles()) return nullptr;
  if (round_to_bf16) return &rounding;
  return &exact;
}

}  // namespace cistern::cpu

#else

const cistern::cpu::MatrixKernel* cistern::cpu::AmxKernel(bool /*round_to_bf16*/) {
  return nullptr;
}

#endif
