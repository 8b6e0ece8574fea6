// The simulated matmul algorithms, and the heuristic that ranks them.

#pragma once

#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <vector>

#include "tests/gpusim/cublaslt/gemm.h"

namespace cistern::gpusim {

// The alignment in bytes of the addresses of A, B, C and D.
using Alignments = std::array<uint32_t, 4>;

// The defaults are cuBLASLt's.
struct Preference {
  uint64_t max_workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  Alignments alignments = {256, 256, 256, 256};
};

// D = transpose(A) * B.
struct Problem {
  // Throws a Fault if the shapes or types do not go together.
  void Validate() const;
  bool is_fp8() const { return a.type == CUDA_R_8F_E4M3; }

  Layout a;
  Layout b;
  Layout d;
};

// What a cublasLtMatmulAlgo_t holds.
struct Algorithm {
  // An algorithm works for any shape, but only for its own types and for strides aligned as it
  // needs.
  bool Serves(const Problem& problem) const;
  uint64_t WorkspaceBytes(const Problem& problem) const;
  // Algorithms that would share their code on a GPU have the same id.
  int id() const;
  bool IsFirstForManyColumns() const { return summation.splits == 1 && !summation.backwards; }

  Summation summation;
  cudaDataType input_type;
  cudaDataType output_type;
  uint32_t stride_alignment;
  Alignments alignments;
};

// Best first. As on a GPU, the best one changes with the number of columns. There are none for FP8
// unless every address, stride and column is a multiple of 16 bytes.
std::vector<Algorithm> ChooseAlgorithms(const Problem& problem, const Preference& preference);

}  // namespace cistern::gpusim
