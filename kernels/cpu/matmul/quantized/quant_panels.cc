// Packs quantised matrices, and reads single rows of them.
#include <algorithm>
#include <cstring>
#include <limits>
#include <span>

#include "kernels/cpu/matmul/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/quantized/quant_panels.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/matmul/quantized/quant_panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

// Adds one output's codes for a run to the panel's, which start as zeros.
template <int kBits>
HWY_INLINE void PackRun(const uint8_t* codes, int place, uint32_t* run) {
  const int half = place / kLanes;
  uint32_t* lane = run + (place % kLanes);
  CISTERN_UNROLL for (int quad = 0; quad < kRunQuads; ++quad, codes += kQuadInputs) {
    uint32_t word = 0;
    std::memcpy(&word, codes, sizeof(word));
    const auto put = [lane](BitField field, uint32_t bits) {
      lane[field.vector * kLanes] |= bits << field.shift;
    };
    put(LowBitsOf(kBits, quad, half), kBits == 8 ? word : word & (0x0FU * kEachByte));
    if constexpr (kBits == 5 || kBits == 6) {
      put(HighBitsOf(kBits, quad, half), (word >> 4U) & (0x03U * kEachByte));
    }
  }
}

// Writes a row's numbers down one column of a plane.
template <typename Number>
void Scatter(std::span<const Number> numbers, Number* column) {
  for (const Number number : numbers) {
    *column = number;
    column += kPanelWidth;
  }
}

template <typename Stored>
void ScatterAs(std::span<const float> numbers, std::byte* plane, int place) {
  std::array<Stored, kLanes> lanes;
  const auto count = static_cast<int>(numbers.size());
  for (int i = 0; i < count; i += kLanes) {
    Store(LoadUpTo(count - i, &numbers[i]), lanes.data());
    Scatter<Stored>(std::span(lanes).first(std::min(kLanes, count - i)),
                    RowOf(reinterpret_cast<Stored*>(plane), i, kPanelWidth) + place);
  }
}

void ScatterScales(std::span<const float> numbers, DType type, std::byte* plane, int place) {
  switch (type) {
    case DType::kBf16:
      ScatterAs<Bf16>(numbers, plane, place);
      break;
    case DType::kF16:
      ScatterAs<F16>(numbers, plane, place);
      break;
    case DType::kF32:
      ScatterAs<float>(numbers, plane, place);
      break;
  }
}

// Fp8Levels would take a NaN for a number, so the row's first scale becomes one in its place.
void KeepFp8Nans(std::span<const uint8_t> codes, const QuantPanel& panel, int place) {
  if (std::memchr(codes.data(), 0x7F, codes.size()) == nullptr &&
      std::memchr(codes.data(), 0xFF, codes.size()) == nullptr) {
    return;
  }
  const float nan = std::numeric_limits<float>::quiet_NaN();
  ScatterScales({&nan, 1}, panel.format.scale_type, panel.scales, place);
}

}  // namespace

void QuantizedKernel::PackRows(const std::byte* from, int first_row, int num_rows,
                               const Matrix& matrix) const {
  const QuantPanel panel(matrix, first_row);
  const int64_t row_bytes = UnpackedRowBytes(matrix);
  const std::span rows(from, num_rows * row_bytes);
  const uint8_t* codes = QuantRow(rows, matrix.quant, matrix.cols).codes.data();
  const int first_place = first_row % kPanelWidth;
  // A few runs at a time, so that their part of the panel stays in cache while all rows fill it.
  constexpr int kStretch = 8 * kQuantRun;
  WithCodeType(matrix.quant.code, [&](auto code) HWY_ATTR {
    for (int first = 0; first < matrix.cols; first += kStretch) {
      for (int i = 0; i < num_rows; ++i) {
        for (int col = first; col < std::min(first + kStretch, matrix.cols); col += kQuantRun) {
          PackRun<BitsOf(code)>(RowOf(codes, i, row_bytes) + col, first_place + i,
                                panel.RunAt(col));
        }
      }
    }
  });
  for (int i = 0; i < num_rows; ++i) {
    const QuantRow row(rows, matrix.quant, matrix.cols, i);
    const int place = first_place + i;
    ScatterScales(row.scales, matrix.quant.scale_type, panel.scales, place);
    ScatterScales(row.minimums, matrix.quant.scale_type, panel.minimums, place);
    Scatter(row.zero_points, panel.zero_points + place);
    Scatter(row.steps, panel.steps + place);
    Scatter(row.minimum_steps, panel.minimum_steps + place);
    if (matrix.quant.code == CodeType::kFp8) KeepFp8Nans(row.codes, panel, place);
  }
}

void QuantizedKernel::AddRow(const Matrix& matrix, int row, float scale, float* sums) const {
  const QuantPanel panel(matrix, row);
  alignas(64) WidePanel weights;
  for (int first = 0; first < matrix.cols; first += kWideInputs) {
    const int depth = std::min(kWideInputs, matrix.cols - first);
    Widen(panel, first, depth, weights);
    for (int i = 0; i < depth; ++i) {
      sums[first + i] += RowOf(weights.data(), i, kPanelWidth)[row % kPanelWidth] * scale;
    }
  }
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
