#include "scheduler/plan/arithmetic.h"

namespace cistern {

absl::Status CheckGpuTakesTypes(const SizingFlags& flags) {
  switch (flags.kv_format) {
    case KvFormat::kBf16:
    case KvFormat::kF16:  // The pool takes the activations' 16-bit type.
    case KvFormat::kInt8:
    case KvFormat::kFp8:
      break;
    case KvFormat::kF32:
      return Invalid("--kv-cache-dtype f32 is only for the CPU");
  }
  if (flags.dtype == DType::kF32) return Invalid("--dtype float32 is only for the CPU");
  return absl::OkStatus();
}

absl::Status CheckDType(const ModelSpec& spec, const SizingFlags& flags, DeviceKind device) {
  if (!flags.dtype) return absl::OkStatus();
  switch (*flags.dtype) {
    case DType::kBf16:
    case DType::kF32:
      break;
    case DType::kF16:
      if (device == DeviceKind::kCpu) {
        return Invalid(
            "--dtype float16 is only for a GPU: the CPU takes auto, bfloat16 or float32");
      }
      if (spec.overflows_f16) {
        return Invalid("this model's activations overflow --dtype float16: use auto or bfloat16");
      }
      break;
  }
  return absl::OkStatus();
}

CpuArithmetic CpuArithmeticFor(const ModelLayout& model, const SizingFlags& flags) {
  if (flags.dtype) {
    switch (*flags.dtype) {
      case DType::kBf16:
        return CpuArithmetic::kBf16;
      case DType::kF32:
        return CpuArithmetic::kF32;
      case DType::kF16:
        break;  // CheckDType refuses it on the CPU.
    }
  }
  if (flags.kv_format == KvFormat::kF32) return CpuArithmetic::kF32;
  if (HasQuantizedMatrix(model) || flags.quantization != Quantization::kNone) {
    return CpuArithmetic::kInt8;
  }
  return AllMatricesAre(StorageFormat::kBf16, model) ? CpuArithmetic::kBf16IfFaster
                                                     : CpuArithmetic::kF32;
}

}  // namespace cistern
