#include "kernels/cpu/kernel_choice.h"

#include "kernels/cpu/attention/attention_segment.h"

namespace cistern::cpu {
namespace {

const MatrixKernel* BestIntegerKernel(IntegerUnit best_unit) {
  for (const IntegerUnit unit : {IntegerUnit::kAmx, IntegerUnit::kDots}) {
    const MatrixKernel* kernel = unit <= best_unit ? IntegerKernel(unit) : nullptr;
    if (kernel != nullptr) return kernel;
  }
  return IntegerKernel(IntegerUnit::kPlain);
}

}  // namespace

KernelChoice::KernelChoice(CpuArithmetic arithmetic, IntegerUnit best_unit)
    : avx512_bf16_(Avx512Bf16Kernel()), amx_(AmxKernel(/*round_to_bf16=*/false)) {
  switch (arithmetic) {
    case CpuArithmetic::kF32:
      break;
    case CpuArithmetic::kBf16:
      rounds_to_bf16_ = true;
      break;
    case CpuArithmetic::kInt8:
      integers_ = BestIntegerKernel(best_unit);
      [[fallthrough]];
    case CpuArithmetic::kBf16IfFaster:
      rounds_to_bf16_ = has_bf16_unit();
      break;
  }
  if (rounds_to_bf16_) amx_ = AmxKernel(/*round_to_bf16=*/true);
}

const MatrixKernel& KernelChoice::For(const Matrix& matrix) const {
  if (matrix.format == StorageFormat::kQuantized) {
    return RoundsToInt8(matrix) ? *integers_ : WideningKernel();
  }
  if (matrix.format != StorageFormat::kBf16) return VectorKernel(matrix.format);
  if (amx_ != nullptr && matrix.cols % kAmxStepInputs == 0) return *amx_;
  if (!rounds_to_bf16_ || matrix.cols % 2 != 0) return VectorKernel(matrix.format);
  return avx512_bf16_ != nullptr ? *avx512_bf16_ : PortablePairKernel();
}

const char* KernelChoice::ActivationTypeFor(const Matrix& matrix) const {
  if (RoundsToInt8(matrix)) return "int8";
  return rounds_to_bf16_ && matrix.format == StorageFormat::kBf16 ? "bfloat16" : "float32";
}

// On a Xeon, AVX-512 BF16 is no faster than f32, so a head that AMX cannot take gains nothing.
KvFormat KernelChoice::BestKvFormat(int head_size) const {
  if (!rounds_to_bf16_ || avx512_bf16_ == nullptr) return KvFormat::kF16;
  const bool gains = amx_ == nullptr ? head_size >= kMinBf16HeadSize : AttendsOnAmx(head_size);
  return gains ? KvFormat::kBf16 : KvFormat::kF16;
}

bool KernelChoice::AttendsOnAmx(int head_size) const {
  return amx_ != nullptr && head_size % kAmxStepInputs == 0 && head_size <= kMaxAmxHeadSize;
}

}  // namespace cistern::cpu
