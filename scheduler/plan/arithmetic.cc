#include "scheduler/plan/arithmetic.h"

namespace cistern {

absl::Status CheckGpuTakesTypes(const SizingFlags& flags) {
  if (flags.kv_dtype == DType::kF32) return Invalid("--kv-cache-dtype f32 is only for the CPU");
  if (flags.dtype == DType::kF32) return Invalid("--dtype float32 is only for the CPU");
  return absl::OkStatus();
}

absl::Status CheckDType(const ModelSpec& spec, const SizingFlags& flags, DeviceKind device) {
  if (flags.dtype != DType::kF16) return absl::OkStatus();
  if (device == DeviceKind::kCpu) {
    return Invalid("--dtype float16 is only for a GPU: the CPU takes auto, bfloat16 or float32");
  }
  if (spec.overflows_f16) {
    return Invalid("this model's activations overflow --dtype float16: use auto or bfloat16");
  }
  return absl::OkStatus();
}

CpuArithmetic CpuArithmeticFor(const ModelLayout& model, const SizingFlags& flags) {
  if (flags.dtype == DType::kBf16) return CpuArithmetic::kBf16;
  if (flags.dtype == DType::kF32 || flags.kv_dtype == DType::kF32) return CpuArithmetic::kF32;
  return AllMatricesAre(DType::kBf16, model) ? CpuArithmetic::kBf16IfFaster : CpuArithmetic::kF32;
}

}  // namespace cistern
