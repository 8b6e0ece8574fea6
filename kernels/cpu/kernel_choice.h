// Which kernels a back end computes with, given its arithmetic and this CPU.
#pragma once

#include "common/capacity.h"
#include "kernels/cpu/matmul/matrix_kernel.h"

namespace cistern::cpu {

class KernelChoice {
 public:
  // Uses no integer unit beyond `best_unit`, even if the CPU has one.
  explicit KernelChoice(CpuArithmetic arithmetic, IntegerUnit best_unit = IntegerUnit::kAmx);

  // Whether matmuls round their activations. Even then, a matrix that no bf16 kernel takes is
  // multiplied in f32.
  bool rounds_to_bf16() const { return rounds_to_bf16_; }

  // Whether products with this matrix round their activations to int8.
  bool RoundsToInt8(const Matrix& matrix) const {
    return integers_ != nullptr && HasIntegerCodes(matrix);
  }

  // Whether bfloat16 was asked for, and leaves this matrix of integer codes to be multiplied in
  // f32.
  bool WidensWithoutGain(const Matrix& matrix) const {
    return rounds_to_bf16_ && HasIntegerCodes(matrix) && integers_ == nullptr;
  }

  // For the log, as --dtype spells it.
  const char* ActivationTypeFor(const Matrix& matrix) const;

  // Whether activations are rounded although no instruction of this CPU gains from it.
  bool RoundsWithoutGain() const { return rounds_to_bf16_ && !has_bf16_unit(); }

  // The same kernel must pack a matrix and read it.
  const MatrixKernel& For(const Matrix& matrix) const;

  // The 16-bit format of keys and values with which attention is fastest.
  KvFormat BestKvFormat(int head_size) const;

  // Whether attention over a bf16 pool uses AMX, beside AVX-512 BF16.
  bool AttendsOnAmx(int head_size) const;

 private:
  static bool HasIntegerCodes(const Matrix& matrix) {
    return matrix.format == StorageFormat::kQuantized && matrix.quant.code != CodeType::kFp8;
  }
  bool has_bf16_unit() const { return amx_ != nullptr || avx512_bf16_ != nullptr; }

  const MatrixKernel* avx512_bf16_;  // These two are null if the CPU lacks them.
  const MatrixKernel* amx_;
  const MatrixKernel* integers_ = nullptr;  // Null unless the arithmetic is kInt8.
  bool rounds_to_bf16_ = false;
};

}  // namespace cistern::cpu
