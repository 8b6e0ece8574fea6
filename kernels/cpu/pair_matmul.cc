// Products of bf16 activations and bf16 weights, two inputs at a time. A panel's lane holds one
// output's weights for two consecutive inputs. Each task rounds its own rows into its scratch.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/cpu/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pair_matmul.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

// For a row of pairs. Rows that were a power of two apart would compete for the same cache sets.
constexpr int StrideFor(int num_inputs) {
  constexpr int kLineFloats = 16;
  return RoundUp(std::min(num_inputs, kMaxDepth) / 2, kLineFloats) | kLineFloats;
}
static_assert(StrideFor(kMaxDepth) * sizeof(float) <= kMinProductScratchBytes);

template <IsPair Pair>
class Pairs final : public MatrixKernel {
 public:
  const char* Name() const override {
    return std::is_same_v<Pair, PortablePair> ? TargetName() : "AVX-512 BF16";
  }

  void PackRows(const std::byte* from, int first_row, int num_rows,
                const Matrix& matrix) const override {
    PackPanelRows<Pair>(from, first_row, num_rows, matrix);
  }

  void AddRow(const Matrix& matrix, int row, float scale, float* sums) const override {
    const Pair* pair = PanelOf<Pair>(matrix, row) + PlaceInPanel<Pair>(row);
    for (int col = 0; col < matrix.cols; col += 2, pair += kPanelWidth) {
      sums[col] += std::bit_cast<float>(pair->bits << 16U) * scale;
      sums[col + 1] += std::bit_cast<float>(pair->bits & 0xFFFF0000U) * scale;
    }
  }

  // Enough panels to repay rounding the rows. A few rows get short tasks, so that one thread can
  // take over from another that has lost its core to the server's own work.
  TaskShape BestTask(const Matrix& weight, int num_rows) const override {
    const int max_rows = kRowBlockFloats / std::max(StrideFor(weight.cols), 256);
    return {.max_rows = max_rows / kMaxTileRows * kMaxTileRows,
            .row_multiple = kMaxTileRows,
            .num_panels = std::clamp(num_rows / 2, kPanelsPerTask, 24),
            .panel_width = kPanelWidth};
  }

  void Multiply(const ProductSlice& slice, const Matrix& weight,
                std::span<float> scratch) const override {
    // The rows are often in another core's cache, and memory should not idle while they come.
    const auto* weights =
        reinterpret_cast<const std::byte*>(PanelOf<Pair>(weight, slice.first_output));
    for (int line = 0; line < kLookaheadBytes; line += 64) PrefetchToL2(weights + line);
    const int stride = StrideFor(weight.cols);
    const int max_rows = static_cast<int>(scratch.size() / stride);
    for (int first = 0; first < slice.x.rows; first += max_rows) {
      const FloatTensor pairs = {scratch.data(), std::min(max_rows, slice.x.rows - first), stride};
      ProductSlice part = slice;
      part.out = slice.out.Rows(first, pairs.rows);
      for (int input = 0; input < weight.cols; input += kMaxDepth) {
        const int count = std::min(kMaxDepth, weight.cols - input);
        for (int row = 0; row < pairs.rows; ++row) {
          RoundToPairs<Pair>(RowOf(slice.x, first + row) + input, count, RowOf(pairs, row));
        }
        MultiplyPanels<Pair>(part, weight, input, pairs, count / 2);
      }
    }
  }
};

const MatrixKernel* PortablePairKernel() {
  static constexpr Pairs<PortablePair> kernel;
  return &kernel;
}

const MatrixKernel* Avx512Bf16Kernel() {
#if HWY_TARGET == HWY_AVX3
  static constexpr Pairs<NativePair> kernel;
  if (avx512_bf16::CpuHasIt()) return &kernel;
#endif
  return nullptr;
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(PortablePairKernel);
HWY_EXPORT(Avx512Bf16Kernel);

const MatrixKernel& PortablePairKernel() { return *HWY_DYNAMIC_DISPATCH(PortablePairKernel)(); }

const MatrixKernel* Avx512Bf16Kernel() { return HWY_DYNAMIC_DISPATCH(Avx512Bf16Kernel)(); }

}  // namespace cistern::cpu
#endif
