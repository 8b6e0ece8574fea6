#pragma once

#include <cstddef>
#include <map>
#include <ranges>
#include <set>
#include <span>
#include <vector>

#include "kernels/cuda/calls.h"
#include "kernels/cuda/columns.h"

namespace cistern::cuda {

// Products with weight matrices, which are kept in row-major order, through cuBLASLt. Each shape
// gets its algorithm the first time that it is run, and keeps it. Not thread-safe.
class MatMuls {
 public:
  // If `batch_invariant`, the algorithm depends on the weights' shape alone and never splits a sum.
  static absl::StatusOr<MatMuls> Open(std::span<std::byte> workspace, bool batch_invariant);

  // Queues out = x * transpose(weight). `out` may be as wide as the weight's padded rows, and has
  // the type of the other two, or f32.
  absl::Status Run(cudaStream_t stream, Tensor x, Tensor weight, Columns out);

  // Whether cuBLAS has an algorithm for RunFp8 of this shape. Never if batch-invariant.
  absl::StatusOr<bool> HasFp8(int inputs, Columns out);

  // Queues out = factor * x * transpose(weight), where both are rows of `inputs` E4M3 codes.
  absl::Status RunFp8(cudaStream_t stream, const std::byte* x, const std::byte* weight, int inputs,
                      float factor, Columns out);

  // Before Freeze, drops the shapes so far, whose operands need then no longer exist.
  void ForgetShapes() { plans_.clear(); }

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
    static Shape Of(cudaDataType type, int inputs, Columns out) {
      return {type, out.whole.dtype, inputs, out.count, out.whole.cols, out.whole.rows};
    }
    Shape WithRows(int count) const {
      return {type, out_dtype, inputs, outputs, out_stride, count};
    }
    friend auto operator<=>(const Shape&, const Shape&) = default;

    cudaDataType type;
    DType out_dtype;
    int inputs;
    int outputs;
    int out_stride;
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
    Columns first_out;
  };

  static absl::StatusOr<Layouts> LayOut(const Shape& shape);

  // Best first.
  absl::StatusOr<std::vector<cublasLtMatmulAlgo_t>> Candidates(const Shape& shape) const;
  bool Supports(const cublasLtMatmulAlgo_t& algorithm, const Layouts& layouts) const;

  // The shape's plan, which is made if it is new. Null if cuBLAS has no algorithm for it.
  absl::StatusOr<Plan*> PlanFor(const Shape& shape);
  absl::Status Launch(cudaStream_t stream, const Plan& plan, const std::byte* x,
                      const std::byte* weight, float factor, Columns out);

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
  std::set<Shape> without_algorithm_;
};

}  // namespace cistern::cuda
