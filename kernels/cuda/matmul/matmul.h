#pragma once

#include <cstddef>
#include <map>
#include <ranges>
#include <span>
#include <vector>

#include "kernels/cuda/calls.h"
#include "kernels/views.h"

namespace cistern::cuda {

// Products with weight matrices, which are kept in row-major order, through cuBLASLt. Each shape
// gets its algorithm the first time that it is run, and keeps it. Not thread-safe.
class MatMuls {
 public:
  // If `batch_invariant`, the algorithm depends on the weights' shape alone and never splits a sum.
  static absl::StatusOr<MatMuls> Open(std::span<std::byte> workspace, bool batch_invariant);

  // Queues out = x * transpose(weight). `out` may be as wide as the weight's padded rows, and has
  // the type of the other two, or f32.
  absl::Status Run(cudaStream_t stream, Tensor x, Tensor weight, Tensor out);

  // From here on, a new shape is an error: cuBLAS might take memory for it.
  //
  // If batch-invariant, each shape of weights first gets the best algorithm that runs every count
  // of rows so far, and gives a row the same bits in each. cuBLAS promises nothing of the kind, so
  // that is tried on the operands that each shape first had, whose `x` and `out` are overwritten.
  absl::Status Freeze(cudaStream_t stream);

 private:
  using Handle = Owned<cublasLtHandle_t, cublasLtDestroy>;
  using Operation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Shape {
    Shape WithRows(int count) const { return {dtype, out_dtype, inputs, outputs, count}; }
    friend auto operator<=>(const Shape&, const Shape&) = default;

    DType dtype;
    DType out_dtype;
    int inputs;
    int outputs;
    int rows;
  };

  struct Layouts {
    Layout weight;
    Layout x;
    Layout out;
  };

  struct Plan {
    Layouts layouts;
    cublasLtMatmulAlgo_t algorithm;
    Tensor first_x;
    Tensor first_weight;
    Tensor first_out;
  };

  static absl::StatusOr<Layouts> LayOut(const Shape& shape);

  // Best first.
  absl::StatusOr<std::vector<cublasLtMatmulAlgo_t>> Candidates(const Shape& shape) const;
  bool Supports(const cublasLtMatmulAlgo_t& algorithm, const Layouts& layouts) const;
  absl::StatusOr<Plan> PlanFor(const Shape& shape) const;

  // These take the plans of one shape of weights.
  using Plans = std::ranges::subrange<std::map<Shape, Plan>::iterator>;
  absl::Status ChooseInvariantAlgorithm(cudaStream_t stream, Plans plans);
  absl::StatusOr<bool> GiveSameBits(cudaStream_t stream, Plans plans);

  Handle handle_;
  Operation operation_;
  std::span<std::byte> workspace_;
  bool batch_invariant_ = false;
  bool frozen_ = false;
  std::map<Shape, Plan> plans_;
};

}  // namespace cistern::cuda
