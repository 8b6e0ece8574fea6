#include "tests/gpusim/cublaslt/algorithms.h"

#include <algorithm>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

// The greatest power of two, up to 16, that divides every column's offset.
uint32_t StrideAlignment(const Problem& problem) {
  const uint64_t bits =
      problem.a.stride_bytes() | problem.b.stride_bytes() | problem.d.stride_bytes() | 16;
  return bits & -bits;
}

bool IsAlignedForFp8(const Problem& problem, const Preference& preference) {
  return StrideAlignment(problem) == 16 && problem.a.rows % 16 == 0 &&
         problem.d.rows * problem.d.element_bytes() % 16 == 0 &&
         std::ranges::min(preference.alignments) >= 16;
}

}  // namespace

void Problem::Validate() const {
  for (const Layout& layout : {a, b, d}) {
    if (layout.rows <= 0 || layout.columns <= 0 || layout.leading_dimension < layout.rows) {
      Fail(cudaErrorInvalidValue, "a matrix is ", layout.rows, " by ", layout.columns,
           " with a leading dimension of ", layout.leading_dimension);
    }
  }
  if (a.rows != b.rows || d.rows != a.columns || d.columns != b.columns) {
    Fail(cudaErrorInvalidValue, "the shapes do not match: A is ", a.rows, " by ", a.columns,
         ", B is ", b.rows, " by ", b.columns, " and D is ", d.rows, " by ", d.columns);
  }
  const auto is_half = [](cudaDataType type) { return type == CUDA_R_16BF || type == CUDA_R_16F; };
  const bool suits_output = d.type == CUDA_R_32F || (is_fp8() ? is_half(d.type) : d.type == a.type);
  if ((!is_half(a.type) && !is_fp8()) || b.type != a.type || !suits_output) {
    Unsupported("these types of matrix");
  }
}

bool Algorithm::Serves(const Problem& problem) const {
  return problem.a.type == input_type && problem.d.type == output_type &&
         StrideAlignment(problem) >= stride_alignment;
}

uint64_t Algorithm::WorkspaceBytes(const Problem& problem) const {
  if (summation.splits == 1) return 0;
  return sizeof(float) * summation.splits * problem.d.rows * problem.d.columns;
}

int Algorithm::id() const {
  return (((input_type * 32 + output_type) * 32 + stride_alignment) * 8 + summation.splits) * 2 +
         summation.backwards;
}

std::vector<Algorithm> ChooseAlgorithms(const Problem& problem, const Preference& preference) {
  if (problem.is_fp8() && !IsAlignedForFp8(problem, preference)) return {};
  const int64_t columns = problem.d.columns;
  std::vector<Summation> orders;
  if (columns <= 4) orders.push_back({.splits = 4});
  if (columns <= 16) orders.push_back({.splits = 2});
  orders.push_back({.backwards = columns <= 32});
  orders.push_back({.backwards = columns > 32});

  const bool may_split =
      (preference.reduction_schemes & CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0;
  std::vector<Algorithm> algorithms;
  for (const Summation order : orders) {
    const Algorithm algorithm{order, problem.a.type, problem.d.type, StrideAlignment(problem),
                              preference.alignments};
    if ((order.splits == 1 || may_split) &&
        algorithm.WorkspaceBytes(problem) <= preference.max_workspace_bytes) {
      algorithms.push_back(algorithm);
    }
  }
  return algorithms;
}

}  // namespace cistern::gpusim
