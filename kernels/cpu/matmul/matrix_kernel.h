// The ways to lay out a weight matrix and to multiply by it, on one thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cpu/float_tensor.h"

namespace cistern::cpu {

// Outputs [first_output, first_output + num_outputs) of x * transpose(weight).
struct ProductSlice {
  FloatTensor x;
  int first_output = 0;  // At the start of a panel.
  int num_outputs = 0;
  FloatTensor out;   // The outputs go to the start of each of its rows.
  bool add = false;  // Whether to add to `out` rather than overwrite it.

  // The last call had the same `x`, matrix and scratch, so the rows that it converted are still in
  // the scratch.
  bool repeats_rows = false;

  // The outputs are logits. Rounding the head's inputs to int8 would cost as much accuracy as
  // rounding those of all the layers, so a second int8 term then holds what the first lost.
  bool is_head = false;
};

// How to cut a product into tasks. A panel is some outputs whose weights are packed together.
struct TaskShape {
  int max_rows = 0;
  int row_multiple = 0;
  int num_panels = 0;
  int panel_width = 0;
};

class MatrixKernel {
 public:
  // The instructions that it runs on, for the log.
  virtual const char* Name() const = 0;

  // Stores consecutive rows, all of one panel.
  virtual void PackRows(const std::byte* from, int first_row, int num_rows,
                        const Matrix& matrix) const = 0;

  // Adds the row, times `scale`, to `sums`.
  virtual void AddRow(const Matrix& matrix, int row, float scale, float* sums) const = 0;

  virtual TaskShape BestTask(const Matrix& weight, int num_rows) const = 0;

  // An output's bits depend neither on the rest of the slice nor on the size of `scratch`.
  virtual void Multiply(const ProductSlice& slice, const Matrix& weight,
                        std::span<float> scratch) const = 0;

 protected:
  ~MatrixKernel() = default;
};

inline constexpr int kMinProductScratchBytes = 32 * 1024;

// For f32 activations, on the widest vectors that this CPU has, which hold VectorLanes() floats.
const MatrixKernel& VectorKernel(StorageFormat format);
int VectorLanes();

// These two round activations to bf16, and take bf16 matrices with an even number of columns. The
// second is null unless the CPU has those instructions.
const MatrixKernel& PortablePairKernel();
const MatrixKernel* Avx512Bf16Kernel();

// For bf16 matrices whose columns are a multiple of kAmxStepInputs, and activations in f32 or
// rounded to bf16. Null unless the CPU has Intel's matrix unit and Linux lets this process use it.
const MatrixKernel* AmxKernel(bool round_to_bf16);
inline constexpr int kAmxStepInputs = 32;

// For f32 activations and any quantised matrix.
const MatrixKernel& WideningKernel();

// The instructions that multiply bytes, slowest first. Every CPU has the first.
enum class IntegerUnit : uint8_t { kPlain, kDots, kAmx };

// Rounds activations to int8, and takes any quantised matrix but an FP8 one. Null if the CPU lacks
// the unit. On one CPU, all units give the same bits.
const MatrixKernel* IntegerKernel(IntegerUnit unit);

}  // namespace cistern::cpu
