// Products of f32 activations and weights in any plain format, which are widened as they are read.
#include <algorithm>
#include <cstdlib>

#include "kernels/cpu/matmul/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/vector_matmul.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/matmul/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

template <typename Stored>
class Vectors final : public MatrixKernel {
 public:
  const char* Name() const override { return TargetName(); }

  void PackRows(const std::byte* from, int first_row, int num_rows,
                const Matrix& matrix) const override {
    PackPanelRows<Stored>(from, first_row, num_rows, matrix);
  }

  void AddRow(const Matrix& matrix, int row, float scale, float* sums) const override {
    const Stored* panel = PanelOf<Stored>(matrix, row);
    for (int col = 0; col < matrix.cols; ++col) {
      const Vec weights = LoadWeights(RowOf(panel, col, kPanelWidth), row / kLanes % 2);
      sums[col] += hn::ExtractLane(weights, row % kLanes) * scale;
    }
  }

  TaskShape BestTask(const Matrix& weight, int /*num_rows*/) const override {
    return {.max_rows = kRowBlockFloats / std::clamp(weight.cols, 256, kMaxDepth),
            .row_multiple = kMaxTileRows,
            .num_panels = kPanelsPerTask,
            .panel_width = kPanelWidth};
  }

  void Multiply(const ProductSlice& slice, const Matrix& weight,
                std::span<float> /*scratch*/) const override {
    const FloatTensor x = slice.x;
    for (int input = 0; input < x.cols; input += kMaxDepth) {
      MultiplyPanels<Stored>(slice, weight, input, {x.data + input, x.rows, x.cols},
                             std::min(kMaxDepth, x.cols - input));
    }
  }
};

const MatrixKernel* VectorKernel(StorageFormat format) {
  static constexpr Vectors<Bf16> for_bf16;
  static constexpr Vectors<F16> for_f16;
  static constexpr Vectors<float> for_f32;
  switch (format) {
    case StorageFormat::kBf16:
      return &for_bf16;
    case StorageFormat::kF16:
      return &for_f16;
    case StorageFormat::kF32:
      return &for_f32;
    case StorageFormat::kQuantized:
      break;
  }
  std::abort();
}

int VectorLanes() { return kLanes; }

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(VectorKernel);
HWY_EXPORT(VectorLanes);

const MatrixKernel& VectorKernel(StorageFormat format) {
  return *HWY_DYNAMIC_DISPATCH(VectorKernel)(format);
}

int VectorLanes() { return HWY_DYNAMIC_DISPATCH(VectorLanes)(); }

}  // namespace cistern::cpu
#endif
