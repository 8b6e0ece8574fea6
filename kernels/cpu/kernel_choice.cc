#include "kernels/cpu/kernel_choice.h"

#include "kernels/cpu/attention/attention_segment.h"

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

// On a Xeon, AVX-512 BF16 is no faster than f32, so a head that AMX cannot take gains nothing.
DType KernelChoice::BestKvDType(int head_size) const {
  if (activations_ != DType::kBf16 || avx512_bf16_ == nullptr) return DType::kF16;
  const bool gains = amx_ == nullptr ? head_size >= kMinBf16HeadSize : AttendsOnAmx(head_size);
  return gains ? DType::kBf16 : DType::kF16;
}

bool KernelChoice::AttendsOnAmx(int head_size) const {
  return amx_ != nullptr && head_size % kAmxStepInputs == 0 && head_size <= kMaxAmxHeadSize;
}

}  // namespace cistern::cpu
