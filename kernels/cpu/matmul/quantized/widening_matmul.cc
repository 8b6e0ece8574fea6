// Products of f32 activations and quantised weights of any code type. A part of a panel is widened
// to its exact values in f32, and then multiplied as plain numbers are.
#include <algorithm>

#include "kernels/cpu/matmul/matrix_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/quantized/widening_matmul.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/matmul/quantized/quant_panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

// Multiplies all of the slice's panels, from `first_input` on, by `x`: `depth` floats a row.
void MultiplyWidened(const ProductSlice& slice, const Matrix& weight, int first_input,
                     FloatTensor x, int depth) {
  alignas(64) WidePanel weights;
  for (int done = 0; done < slice.num_outputs; done += kPanelWidth) {
    const QuantPanel panel(weight, slice.first_output + done);
    for (int input = 0; input < depth; input += kWideInputs) {
      const int count = std::min(kWideInputs, depth - input);
      Widen(panel, first_input + input, count, weights);
      MultiplyPanel<float>(x.rows, slice.num_outputs - done,
                           {.x = x.data + input,
                            .x_stride = x.cols,
                            .panel = weights.data(),
                            .panel_stride = 0,
                            .depth = count,
                            .out = slice.out.data + done,
                            .out_stride = slice.out.cols,
                            .add = slice.add || first_input + input > 0});
    }
  }
}

class Widening final : public QuantizedKernel {
 public:
  const char* Name() const override { return TargetName(); }

  TaskShape BestTask(const Matrix& weight, int /*num_rows*/) const override {
    return {.max_rows = 2 * kRowBlockFloats / std::clamp(weight.cols, 256, kMaxDepth),
            .row_multiple = kMaxTileRows,
            .num_panels = weight.input_order == nullptr ? kPanelsPerTask : 4 * kPanelsPerTask,
            .panel_width = kPanelWidth};
  }

  void Multiply(const ProductSlice& slice, const Matrix& weight,
                std::span<float> scratch) const override {
    const int max_rows =
        weight.input_order == nullptr ? slice.x.rows : static_cast<int>(scratch.size() / kMaxDepth);
    for (int first = 0; first < slice.x.rows; first += max_rows) {
      const FloatTensor x = slice.x.Rows(first, std::min(max_rows, slice.x.rows - first));
      ProductSlice part = slice;
      part.out = slice.out.Rows(first, x.rows);
      for (int input = 0; input < weight.cols; input += kMaxDepth) {
        const int depth = std::min(kMaxDepth, weight.cols - input);
        FloatTensor inputs = {x.data + input, x.rows, x.cols};
        if (weight.input_order != nullptr) {
          inputs = {scratch.data(), x.rows, depth};
          for (int row = 0; row < x.rows; ++row) {
            GatherInputs(RowOf(x, row), weight.input_order + input, depth, RowOf(inputs, row));
          }
        }
        MultiplyWidened(part, weight, input, inputs, depth);
      }
    }
  }
};

const MatrixKernel* WideningKernel() {
  static constexpr Widening kernel;
  return &kernel;
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(WideningKernel);

const MatrixKernel& WideningKernel() { return *HWY_DYNAMIC_DISPATCH(WideningKernel)(); }

}  // namespace cistern::cpu
#endif
