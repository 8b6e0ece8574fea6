#include "kernels/cuda/quantized/quantized_matrices.h"

#include <algorithm>

#include "kernels/cuda/quantized/quantized_check.h"

namespace cistern::cuda {

QuantizedMatrices::QuantizedMatrices(const Gpu& gpu, const Capacity& capacity,
                                     std::span<std::byte> scratch)
    : products_{.scratch = scratch,
                .max_rows = capacity.max_num_batched_tokens,
                .num_multiprocessors = gpu.num_multiprocessors,
                .batch_invariant = capacity.cuda.batch_invariant,
                .may_use_fp8 = gpu.has_fp8() && !capacity.cuda.batch_invariant},
      dtype_(capacity.activation_dtype) {}

absl::Status QuantizedMatrices::Admit(cudaStream_t stream, MatMuls& cublas, const Matrix& matrix) {
  Kind kind = {matrix.quant, matrix.input_order != nullptr};
  if (kind.format.span >= matrix.cols) kind.format.span = 0;
  if (std::ranges::count(checked_, kind) > 0) return absl::OkStatus();

  ASSIGN_OR_RETURN(const QuantizedVerdict verdict,
                   CheckQuantized(stream, cublas, products_, dtype_, matrix));
  if (!verdict.look_up || !verdict.unpacked) {
    return absl::FailedPreconditionError(fmt::format(
        "{}-bit weights gave wrong results on this GPU, even on the plainest path; use --device "
        "cpu, or a model that is not quantised",
        BitsOf(matrix.quant.code)));
  }
  if (!verdict.fused) {
    products_.may_fuse = false;
    warnings_.emplace_back(
        "the kernel for quantised weights gave wrong results on this GPU, so every product "
        "unpacks its matrix first, which makes decoding far slower");
  }
  if (!verdict.fp8) {
    products_.may_use_fp8 = false;
    warnings_.emplace_back(
        "cuBLAS's FP8 product is missing or gave wrong results on this GPU, so slower 16-bit "
        "products run in its place");
  }
  checked_.push_back(kind);
  return absl::OkStatus();
}

absl::Status QuantizedMatrices::Multiply(cudaStream_t stream, MatMuls& cublas, Tensor x,
                                         const Matrix& weight, const float* bias,
                                         Columns out) const {
  ASSIGN_OR_RETURN(const QuantizedPath path, products_.PathFor(cublas, weight, out));
  return products_.Run(stream, cublas, path, x, weight, bias, out);
}

}  // namespace cistern::cuda
