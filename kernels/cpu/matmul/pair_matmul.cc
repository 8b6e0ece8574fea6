// Products of bf16 activations and bf16 weights, two inputs at a time. A panel's lane holds one
// output's weights for two consecutive inputs. A thread rounds its rows into its own scratch.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/cpu/matmul/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/pair_matmul.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/matmul/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

// The stride between rows of pairs. Rows that were a power of two apart would compete for the same
// cache sets.
constexpr int StrideFor(int num_inputs) {
  constexpr int kLineFloats = 16;
  return RoundUp(std::min(num_inputs, kMaxDepth) / 2, kLineFloats) | kLineFloats;
}
static_assert(StrideFor(kMaxDepth) * sizeof(float) <= kMinProductScratchBytes);

// The scratch that holds all inputs of some rows at once, so that the next task need not round them
// again.
constexpr int64_t FloatsToKeep(int64_t num_rows, int num_inputs) {
  return num_rows * StrideFor(num_inputs) * CeilDiv(num_inputs, kMaxDepth);
}
static_assert(kRowBlockFloats * sizeof(float) <= kMinPrivateScratchBytes);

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

  // Short tasks balance the threads' load, but one that another thread takes over starts with cold
  // weights. If the rounded rows do not fit in the scratch, a task needs more panels to repay
  // rounding them again.
  TaskShape BestTask(const Matrix& weight, int num_rows) const override {
    const int max_rows =
        kRowBlockFloats / std::max(StrideFor(weight.cols), 256) / kMaxTileRows * kMaxTileRows;
    const bool stay = FloatsToKeep(std::min(num_rows, max_rows), weight.cols) <= kRowBlockFloats;
    return {.max_rows = max_rows,
            .row_multiple = kMaxTileRows,
            .num_panels = stay ? std::clamp(num_rows, kPanelsPerTask, 16) : 24,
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
    const bool stay = FloatsToKeep(slice.x.rows, weight.cols) <= std::ssize(scratch);
    for (int first = 0; first < slice.x.rows; first += max_rows) {
      FloatTensor pairs = {scratch.data(), std::min(max_rows, slice.x.rows - first), stride};
      ProductSlice part = slice;
      part.out = slice.out.Rows(first, pairs.rows);
      for (int input = 0; input < weight.cols; input += kMaxDepth) {
        const int count = std::min(kMaxDepth, weight.cols - input);
        for (int row = 0; row < pairs.rows && !(stay && slice.repeats_rows); ++row) {
          RoundToPairs<Pair>(RowOf(slice.x, first + row) + input, count, RowOf(pairs, row));
        }
        MultiplyPanels<Pair>(part, weight, input, pairs, count / 2);
        if (stay) pairs.data = RowOf(pairs, pairs.rows);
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
