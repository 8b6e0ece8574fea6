// How a quantised matrix lies in the GPU's memory.
//
// Rows come in panels of 32. A tile is one run of 32 columns of a panel, and is what a warp
// multiplies at a time. The codes come first, tile after tile:
//
// - A tile of 8-bit integers is in row-major order.
// - A tile of narrower codes has their low four bits in row-major order, in a word for each eight
//   codes. The even codes are in a word's low half and the odd ones in its high half, so that one
//   shift and one mask give two neighbours. Any higher bits follow, as HighBitsOf() describes.
// - FP8 has no tiles: the whole matrix is in row-major order, which is what cuBLASLt takes.
//
// Then come the scales, the minimums, the zero points and the two kinds of step. Each kind is a
// list of [panel][span or group][row of the panel].
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/model/buffer_sizes.h"
#include "kernels/views.h"

namespace cistern::cuda {

inline constexpr int kPanelRows = kMatrixRowAlignment;

// A thread handles this many neighbouring codes of a row, which are always of one group.
inline constexpr int kPieceCols = 8;
inline constexpr int kPiecesPerRun = kQuantRun / kPieceCols;

inline constexpr int kLowTileBytes = kPanelRows * kQuantRun / 2;

// What a format lacks is null.
struct PackedNumbers {
  std::byte* scales = nullptr;
  std::byte* minimums = nullptr;
  std::byte* zero_points = nullptr;
  std::byte* steps = nullptr;
  std::byte* minimum_steps = nullptr;
};

struct PackedMatrix {
  explicit PackedMatrix(const Matrix& matrix)
      : format(matrix.quant),
        bits(BitsOf(format.code)),
        scale_bytes(BytesOf(format.scale_type)),
        num_runs(matrix.cols / kQuantRun),
        span_runs(format.span / kQuantRun),
        num_spans(CeilDiv(matrix.cols, format.span)),
        codes(matrix.data) {
    const int64_t rows = RoundUp(matrix.rows, kPanelRows);
    std::byte* next = codes + (rows / kPanelRows * num_runs * tile_bytes());
    const auto take = [&](int row_bytes) {
      std::byte* list = row_bytes == 0 ? nullptr : next;
      next += rows * row_bytes;
      return list;
    };
    const QuantCounts counts = CountsOf(format, matrix.cols);
    numbers = {take(counts.scales * scale_bytes), take(counts.minimums * scale_bytes),
               take(counts.zero_points), take(counts.steps), take(counts.minimum_steps)};
  }

  constexpr int cols() const { return num_runs * kQuantRun; }
  constexpr int tile_bytes() const { return kPanelRows * kQuantRun / 8 * bits; }
  constexpr int groups_per_run() const { return kQuantRun / GroupSizeOf(format.code); }

  // The distances, in bytes, to the next tile of a panel, and to the next row of an 8-bit tile.
  constexpr int tile_stride() const { return is_fp8() ? kQuantRun : tile_bytes(); }
  constexpr int row_stride() const { return is_fp8() ? cols() : kQuantRun; }

  constexpr std::byte* Tile(int64_t panel, int run) const {
    return codes + (panel * num_runs * tile_bytes()) + (int64_t{run} * tile_stride());
  }

  // Where a row's number is in a list that has one for each span, or for each group.
  constexpr int64_t SpanIndex(int row, int span) const { return IndexIn(num_spans, row, span); }
  constexpr int64_t GroupIndex(int row, int group) const {
    return IndexIn(num_runs * groups_per_run(), row, group);
  }

  QuantFormat format;
  int bits;
  int scale_bytes;
  int num_runs;  // In a row.
  int span_runs;
  int num_spans;
  std::byte* codes;
  PackedNumbers numbers;

 private:
  constexpr bool is_fp8() const { return format.code == CodeType::kFp8; }

  static constexpr int64_t IndexIn(int64_t count, unsigned row, int index) {
    return (((row / kPanelRows * count) + index) * kPanelRows) + (row % kPanelRows);
  }
};

// Where in its tile the word with a piece's low bits is. `row` counts from the panel's first.
constexpr int LowBitsOffset(unsigned row, int piece) {
  return 4 * (static_cast<int>(row * kPiecesPerRun) + piece);
}

// The one or two high bits of 5-bit and 6-bit codes. Rows that are eight apart, which one thread
// multiplies, share a word. Shifted right, it has each code's bits where the low word has that
// code's first bits.
struct HighBits {
  int offset;
  unsigned shift;
};

constexpr HighBits HighBitsOf(int bits, unsigned row, int piece) {
  const unsigned first_bit = row / 8 * (bits - 4);
  return {kLowTileBytes + LowBitsOffset((first_bit / 4 * 8) + (row % 8), piece), first_bit % 4};
}

}  // namespace cistern::cuda
