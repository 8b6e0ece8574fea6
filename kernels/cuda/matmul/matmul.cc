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

absl::Status MatMuls::Run(cudaStream_t stream, Tensor x, Tensor weight, Columns out) {
  ASSIGN_OR_RETURN(Plan* const plan, PlanFor(Shape::Of(TypeOf(weight.dtype), x.cols, out)));
  if (plan == nullptr) {
    return absl::InternalError(fmt::format("cuBLAS has no {}matmul of {} x {} x {}",
                                           batch_invariant_ ? "batch-invariant " : "", x.rows,
                                           x.cols, out.count));
  }
  if (plan->first_x.data == nullptr) {
    std::tie(plan->first_x, plan->first_weight, plan->first_out) = std::tie(x, weight, out);
  }
  return Launch(stream, *plan, x.data, weight.data, /*factor=*/1, out);
}

absl::StatusOr<bool> MatMuls::HasFp8(int inputs, Columns out) {
  if (batch_invariant_) return false;
  ASSIGN_OR_RETURN(const Plan* const plan, PlanFor(Shape::Of(CUDA_R_8F_E4M3, inputs, out)));
  return plan != nullptr;
}

absl::Status MatMuls::RunFp8(cudaStream_t stream, const std::byte* x, const std::byte* weight,
                             int inputs, float factor, Columns out) {
  return Launch(stream, plans_.at(Shape::Of(CUDA_R_8F_E4M3, inputs, out)), x, weight, factor, out);
}

absl::Status MatMuls::Launch(cudaStream_t stream, const Plan& plan, const std::byte* x,
                             const std::byte* weight, float factor, Columns out) {
  const Layouts& layouts = plan.layouts;
  const float zero = 0;
  return Check(cublasLtMatmul(handle_.get(), operation_.get(), &factor, weight,
                              layouts.weight.get(), x, layouts.x.get(), &zero, out.RowData(0),
                              layouts.out.get(), out.RowData(0), layouts.out.get(), &plan.algorithm,
                              workspace_.data(), workspace_.size(), stream),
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
      RETURN_IF_ERROR(Download(stream, plan.first_out.RowData(shape.rows - 1 - i), result.data(),
                               result.size()));
      RETURN_IF_ERROR(Wait(stream));
      if (first_results.try_emplace(i, result).first->second != result) return false;
    }
  }
  return true;
}

absl::StatusOr<MatMuls::Layouts> MatMuls::LayOut(const Shape& shape) {
  const auto layout = [](cudaDataType type, int rows, int cols, int stride) {
    return Create<Layout>("describing a matrix", cublasLtMatrixLayoutCreate, type, cols, rows,
                          stride);
  };
  Layouts layouts;
  ASSIGN_OR_RETURN(layouts.weight, layout(shape.type, shape.outputs, shape.inputs, shape.inputs));
  ASSIGN_OR_RETURN(layouts.x, layout(shape.type, shape.rows, shape.inputs, shape.inputs));
  ASSIGN_OR_RETURN(layouts.out,
                   layout(TypeOf(shape.out_dtype), shape.rows, shape.outputs, shape.out_stride));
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
  if (shape.out_stride != shape.outputs) {
    constexpr uint32_t kColumnsAlignment = 16;
    RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, kColumnsAlignment));
    RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, kColumnsAlignment));
  }

  ASSIGN_OR_RETURN(const Layouts layouts,
                   LayOut(batch_invariant_ ? shape.WithRows(kTypicalRows) : shape));
  std::array<cublasLtMatmulHeuristicResult_t, kNumCandidates> candidates{};
  int count = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), operation_.get(), layouts.weight.get(), layouts.x.get(), layouts.out.get(),
      layouts.out.get(), preference.get(), kNumCandidates, candidates.data(), &count);
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return algorithms;
  RETURN_IF_ERROR(Check(status, kWhat));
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

absl::StatusOr<MatMuls::Plan*> MatMuls::PlanFor(const Shape& shape) {
  if (const auto found = plans_.find(shape); found != plans_.end()) return &found->second;
  if (without_algorithm_.contains(shape)) return nullptr;
  if (frozen_) {
    return absl::InternalError(fmt::format("a matmul of {} x {} x {} was not warmed up", shape.rows,
                                           shape.inputs, shape.outputs));
  }
  ASSIGN_OR_RETURN(Layouts layouts, LayOut(shape));
  ASSIGN_OR_RETURN(const auto candidates, Candidates(shape));
  for (const cublasLtMatmulAlgo_t& algorithm : candidates) {
    if (!Supports(algorithm, layouts)) continue;
    return &plans_.emplace(shape, Plan{std::move(layouts), algorithm}).first->second;
  }
  without_algorithm_.insert(shape);
  return nullptr;
}

}  // namespace cistern::cuda
