// cuBLAS reads matrices by columns, so what it sees of each of ours is the transpose, and it is
// asked for transpose(out) = weight * transpose(x).
#include "kernels/cuda/matmul/matmul.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

namespace cistern::cuda {
namespace {

// A batch-invariant algorithm is the best for this many rows, a fair compromise between decode and
// prefill.
constexpr int kTypicalRows = 128;

constexpr int kNumCandidates = 8;
constexpr int kNumProbeRows = 16;

cudaDataType TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kBf16:
      return CUDA_R_16BF;
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kF32:
      return CUDA_R_32F;
  }
  std::abort();
}

absl::StatusOr<bool> SplitsSums(const cublasLtMatmulAlgo_t& algorithm) {
  int32_t num_parts = 0;
  size_t written = 0;
  RETURN_IF_ERROR(
      Check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                 &num_parts, sizeof(num_parts), &written),
            "describing a matmul"));
  return num_parts != 0 && num_parts != 1;
}

// Numbers of either sign, under 2 in either 16-bit type.
std::vector<uint16_t> ProbeRow(int index, int size) {
  std::minstd_rand random(index + 1);
  std::vector<uint16_t> row(size);
  for (uint16_t& bits : row) bits = ((random() >> 8U) & 0x83FFU) | 0x3C00U;
  return row;
}

}  // namespace

absl::StatusOr<MatMuls> MatMuls::Open(std::span<std::byte> workspace, bool batch_invariant) {
  constexpr std::string_view kWhat = "starting cuBLAS";
  MatMuls matmuls;
  matmuls.workspace_ = workspace;
  matmuls.batch_invariant_ = batch_invariant;
  ASSIGN_OR_RETURN(matmuls.handle_, Create<Handle>(kWhat, cublasLtCreate));
  ASSIGN_OR_RETURN(matmuls.operation_, Create<Operation>(kWhat, cublasLtMatmulDescCreate,
                                                         CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const int32_t transposed = CUBLAS_OP_T;
  RETURN_IF_ERROR(
      Check(cublasLtMatmulDescSetAttribute(matmuls.operation_.get(), CUBLASLT_MATMUL_DESC_TRANSA,
                                           &transposed, sizeof(transposed)),
            kWhat));
  return matmuls;
}

absl::Status MatMuls::Run(cudaStream_t stream, Tensor x, Tensor weight, Tensor out) {
  const Shape shape{weight.dtype, out.dtype, x.cols, out.cols, x.rows};
  auto found = plans_.find(shape);
  if (found == plans_.end()) {
    if (frozen_) {
      return absl::InternalError(
          fmt::format("a matmul of {} x {} x {} was not warmed up", x.rows, x.cols, out.cols));
    }
    ASSIGN_OR_RETURN(Plan plan, PlanFor(shape));
    std::tie(plan.first_x, plan.first_weight, plan.first_out) = std::tie(x, weight, out);
    found = plans_.emplace(shape, std::move(plan)).first;
  }
  const Layouts& layouts = found->second.layouts;
  const float one = 1;
  const float zero = 0;
  return Check(cublasLtMatmul(
                   handle_.get(), operation_.get(), &one, weight.data, layouts.weight.get(), x.data,
                   layouts.x.get(), &zero, out.data, layouts.out.get(), out.data, layouts.out.get(),
                   &found->second.algorithm, workspace_.data(), workspace_.size(), stream),
               "running a matmul");
}

absl::Status MatMuls::Freeze(cudaStream_t stream) {
  frozen_ = true;
  for (auto first = plans_.begin(); batch_invariant_ && first != plans_.end();) {
    const auto end = plans_.upper_bound(first->first.WithRows(std::numeric_limits<int>::max()));
    RETURN_IF_ERROR(ChooseInvariantAlgorithm(stream, {std::exchange(first, end), end}));
  }
  return absl::OkStatus();
}

absl::Status MatMuls::ChooseInvariantAlgorithm(cudaStream_t stream, Plans plans) {
  const Shape shape = plans.front().first;
  ASSIGN_OR_RETURN(const auto candidates, Candidates(shape));
  for (const cublasLtMatmulAlgo_t& algorithm : candidates) {
    const auto supports = [&](const auto& each) {
      return Supports(algorithm, each.second.layouts);
    };
    if (!std::ranges::all_of(plans, supports)) continue;
    for (auto& each : plans) each.second.algorithm = algorithm;
    ASSIGN_OR_RETURN(const bool same, GiveSameBits(stream, plans));
    if (same) return absl::OkStatus();
  }
  return absl::FailedPreconditionError(fmt::format(
      "--batch-invariant cannot be kept on this GPU: with weights of {} x {}, none of cuBLAS's {} "
      "algorithms gives a row the same bits in every batch",
      shape.outputs, shape.inputs, candidates.size()));
}

absl::StatusOr<bool> MatMuls::GiveSameBits(cudaStream_t stream, Plans plans) {
  // The probes go in the last rows, so their row numbers differ from shape to shape.
  std::map<int, std::vector<std::byte>> first_results;
  for (const auto& [shape, plan] : plans) {
    const int num_probes = std::min(kNumProbeRows, shape.rows);
    for (int i = 0; i < num_probes; ++i) {
      const std::vector<uint16_t> row = ProbeRow(i, shape.inputs);
      RETURN_IF_ERROR(Upload(stream, row.data(), plan.first_x.Rows(shape.rows - 1 - i, 1).data,
                             row.size() * sizeof(row[0])));
      RETURN_IF_ERROR(Wait(stream));
    }
    RETURN_IF_ERROR(Run(stream, plan.first_x, plan.first_weight, plan.first_out));

    for (int i = 0; i < num_probes; ++i) {
      std::vector<std::byte> result(static_cast<size_t>(shape.outputs) * BytesOf(shape.out_dtype));
      RETURN_IF_ERROR(Download(stream, plan.first_out.Rows(shape.rows - 1 - i, 1).data,
                               result.data(), result.size()));
      RETURN_IF_ERROR(Wait(stream));
      if (first_results.try_emplace(i, result).first->second != result) return false;
    }
  }
  return true;
}

absl::StatusOr<MatMuls::Layouts> MatMuls::LayOut(const Shape& shape) {
  const auto layout = [](DType dtype, int rows, int cols) {
    return Create<Layout>("describing a matrix", cublasLtMatrixLayoutCreate, TypeOf(dtype), cols,
                          rows, cols);
  };
  Layouts layouts;
  ASSIGN_OR_RETURN(layouts.weight, layout(shape.dtype, shape.outputs, shape.inputs));
  ASSIGN_OR_RETURN(layouts.x, layout(shape.dtype, shape.rows, shape.inputs));
  ASSIGN_OR_RETURN(layouts.out, layout(shape.out_dtype, shape.rows, shape.outputs));
  return layouts;
}

absl::StatusOr<std::vector<cublasLtMatmulAlgo_t>> MatMuls::Candidates(const Shape& shape) const {
  constexpr std::string_view kWhat = "choosing a matmul";
  using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;
  ASSIGN_OR_RETURN(const auto preference,
                   Create<Preference>(kWhat, cublasLtMatmulPreferenceCreate));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return Check(
        cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(value)),
        kWhat);
  };
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_.size()}));
  // The other ways to split a sum add its parts in 16 bits.
  const uint32_t splitting =
      batch_invariant_ ? CUBLASLT_REDUCTION_SCHEME_NONE : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, splitting));

  ASSIGN_OR_RETURN(const Layouts layouts,
                   LayOut(batch_invariant_ ? shape.WithRows(kTypicalRows) : shape));
  std::array<cublasLtMatmulHeuristicResult_t, kNumCandidates> candidates{};
  int count = 0;
  RETURN_IF_ERROR(Check(
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation_.get(), layouts.weight.get(),
                                     layouts.x.get(), layouts.out.get(), layouts.out.get(),
                                     preference.get(), kNumCandidates, candidates.data(), &count),
      kWhat));
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  for (const cublasLtMatmulHeuristicResult_t& candidate : std::span(candidates).first(count)) {
    if (candidate.state != CUBLAS_STATUS_SUCCESS) continue;
    ASSIGN_OR_RETURN(const bool splits, SplitsSums(candidate.algo));
    if (!batch_invariant_ || !splits) algorithms.push_back(candidate.algo);
  }
  return algorithms;
}

bool MatMuls::Supports(const cublasLtMatmulAlgo_t& algorithm, const Layouts& layouts) const {
  cublasLtMatmulHeuristicResult_t result{};
  return cublasLtMatmulAlgoCheck(handle_.get(), operation_.get(), layouts.weight.get(),
                                 layouts.x.get(), layouts.out.get(), layouts.out.get(), &algorithm,
                                 &result) == CUBLAS_STATUS_SUCCESS &&
         result.workspaceSize <= workspace_.size();
}

absl::StatusOr<MatMuls::Plan> MatMuls::PlanFor(const Shape& shape) const {
  ASSIGN_OR_RETURN(Layouts layouts, LayOut(shape));
  ASSIGN_OR_RETURN(const auto candidates, Candidates(shape));
  for (const cublasLtMatmulAlgo_t& algorithm : candidates) {
    if (Supports(algorithm, layouts)) return Plan{std::move(layouts), algorithm};
  }
  return absl::InternalError(fmt::format("cuBLAS has no {}matmul of {} x {} x {}",
                                         batch_invariant_ ? "batch-invariant " : "", shape.rows,
                                         shape.inputs, shape.outputs));
}

}  // namespace cistern::cuda
