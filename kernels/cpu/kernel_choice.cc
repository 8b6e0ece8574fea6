#include "kernels/cpu/kernel_choice.h"

#include "kernels/cpu/attention_segment.h"

namespace cistern::cpu {

KernelChoice::KernelChoice(CpuArithmetic arithmetic)
    : avx512_bf16_(Avx512Bf16Kernel()), amx_(AmxKernel(DType::kF32)) {
  if (arithmetic == CpuArithmetic::kBf16 ||
      (arithmetic == CpuArithmetic::kBf16IfFaster && has_bf16_unit())) {
    activations_ = DType::kBf16;
    amx_ = AmxKernel(DType::kBf16);
  }
}

const MatrixKernel& KernelChoice::For(const Matrix& matrix) const {
  if (matrix.dtype != DType::kBf16) return VectorKernel(matrix.dtype);
  if (amx_ != nullptr && matrix.cols % kAmxStepInputs == 0) return *amx_;
  if (activations_ == DType::kF32 || matrix.cols % 2 != 0) return VectorKernel(matrix.dtype);
  return avx512_bf16_ != nullptr ? *avx512_bf16_ : PortablePairKernel();
}

// A Xeon with AMX has twice the vector units for f32 that it has for bf16, so it would gain
// nothing.
DType KernelChoice::BestKvDType(int head_size) const {
  const bool gains = activations_ == DType::kBf16 && avx512_bf16_ != nullptr && amx_ == nullptr;
  return gains && head_size >= kMinBf16HeadSize ? DType::kBf16 : DType::kF16;
}

}  // namespace cistern::cpu
