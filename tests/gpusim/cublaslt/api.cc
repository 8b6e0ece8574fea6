// cuBLASLt's functions. Each opaque type points to, or holds, a struct of ours.

#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>
#include <vector>

#include "tests/gpusim/cublaslt/algorithms.h"
#include "tests/gpusim/cublaslt/gemm.h"
#include "tests/gpusim/fault.h"
#include "tests/gpusim/runtime/device.h"

namespace cistern::gpusim {
namespace {

constexpr uint64_t kHandleBytes = 1 << 20;
constexpr uint64_t kAlgorithmCodeBytes = 256 << 10;
constexpr uint64_t kWorkspaceAlignment = 256;

struct Handle {};

struct Operation {
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
};

cublasStatus_t LibraryCall(std::string_view function, absl::FunctionRef<void(Device&)> body) {
  switch (Call(function, body)) {
    case cudaSuccess:
      return CUBLAS_STATUS_SUCCESS;
    case cudaErrorNoDevice:
      return CUBLAS_STATUS_NOT_INITIALIZED;
    case cudaErrorMemoryAllocation:
      return CUBLAS_STATUS_ALLOC_FAILED;
    case cudaErrorInvalidValue:
      return CUBLAS_STATUS_INVALID_VALUE;
    case cudaErrorNotSupported:
      return CUBLAS_STATUS_NOT_SUPPORTED;
    default:
      return CUBLAS_STATUS_EXECUTION_FAILED;
  }
}

template <typename T>
T& Open(void* opaque) {
  if (opaque == nullptr) Fail(cudaErrorInvalidValue, "a handle or descriptor is null");
  return *static_cast<T*>(opaque);
}

template <typename Opaque, typename T>
void Create(Opaque** opaque, const T& value) {
  *opaque = reinterpret_cast<Opaque*>(new T(value));
}

template <typename T>
void SetAttribute(T& attribute, const void* value, size_t size) {
  if (size != sizeof(T)) Fail(cudaErrorInvalidValue, "the attribute has ", sizeof(T), " bytes");
  std::memcpy(&attribute, value, size);
}

Problem ReadProblem(void* handle, void* operation, void* a, void* b, void* c, void* d) {
  Open<Handle>(handle);
  const auto [transpose_a, transpose_b] = Open<Operation>(operation);
  if (transpose_a != CUBLAS_OP_T || transpose_b != CUBLAS_OP_N) {
    Unsupported("products other than transpose(A) * B");
  }
  if (Open<Layout>(c) != Open<Layout>(d)) Unsupported("different layouts for C and D");
  const Problem problem{Open<Layout>(a), Open<Layout>(b), Open<Layout>(d)};
  problem.Validate();
  return problem;
}

Algorithm ReadAlgorithm(const cublasLtMatmulAlgo_t& opaque) {
  static_assert(sizeof(Algorithm) <= sizeof(opaque));
  Algorithm algorithm;
  std::memcpy(static_cast<void*>(&algorithm), &opaque, sizeof(algorithm));
  if (algorithm.summation.splits < 1 || algorithm.summation.splits > 4) {
    Fail(cudaErrorInvalidValue, "the algorithm is not from the heuristic");
  }
  return algorithm;
}

void Describe(const Algorithm& algorithm, const Problem& problem,
              cublasLtMatmulHeuristicResult_t& result) {
  result.workspaceSize = algorithm.WorkspaceBytes(problem);
  result.state = CUBLAS_STATUS_SUCCESS;
  result.wavesCount = 1;
}

// Without an algorithm, cublasLtMatmul asks the heuristic itself.
Algorithm DefaultAlgorithm(const Problem& problem, uint64_t workspace_bytes) {
  if (problem.is_fp8()) Unsupported("FP8 without an algorithm");
  const uint32_t input = problem.a.element_bytes();
  const uint32_t output = problem.d.element_bytes();
  return ChooseAlgorithms(problem, {.max_workspace_bytes = workspace_bytes,
                                    .alignments = {input, input, output, output}})[0];
}

struct Product {
  void CheckArguments() const {
    if (!algorithm.Serves(problem)) {
      Fail(cudaErrorNotSupported, "the algorithm was chosen for other types or strides");
    }
    for (int i = 0; i < 4; ++i) {
      if (addresses[i] % algorithm.alignments[i] != 0) {
        Fail(cudaErrorInvalidValue, "misaligned ", std::string_view("ABCD").substr(i, 1), " at ",
             Hex(addresses[i]), ": the heuristic was promised ", algorithm.alignments[i], " bytes");
      }
    }
    if (workspace % kWorkspaceAlignment != 0) Fail(cudaErrorInvalidValue, "misaligned workspace");
    if (workspace_bytes < algorithm.WorkspaceBytes(problem)) {
      Fail(cudaErrorInvalidValue, "the algorithm needs a workspace of ",
           algorithm.WorkspaceBytes(problem), " bytes");
    }
  }

  void Run(Device& device) const {
    // The planted error grows with the logarithm of the column count, in steps large enough for
    // bf16.
    const int steps = std::bit_width(static_cast<uint64_t>(problem.d.columns - 1));
    const bool broken = device.settings.break_gemm ||
                        (device.settings.break_first_gemm && algorithm.IsFirstForManyColumns());
    float error = broken ? steps * 0x1p-9f : 0;
    if (device.settings.break_sums || (device.settings.break_fp8 && problem.is_fp8()) ||
        (device.settings.break_f32_sums && problem.d.type == CUDA_R_32F)) {
      error = 0.125f;
    }
    try {
      if (workspace_bytes > 0) {
        device.memory.Clobber(workspace + workspace_bytes - 1, 1);
        device.memory.Clobber(workspace, algorithm.WorkspaceBytes(problem));
      }
      Multiply(device.memory, alpha * (1 + error), {problem.a, addresses[0]},
               {problem.b, addresses[1]}, {problem.d, addresses[3]}, algorithm.summation);
    } catch (const Fault& fault) {
      Fail(fault.code, "cublasLtMatmul with m = ", problem.d.rows, ", n = ", problem.d.columns,
           " and k = ", problem.a.rows, ": ", fault.message);
    }
    ++device.counters.gemms;
  }

  Problem problem;
  Algorithm algorithm;
  float alpha;
  std::array<uint64_t, 4> addresses;  // Of A, B, C and D.
  uint64_t workspace;
  uint64_t workspace_bytes;
};

}  // namespace

// The functions' names are NVIDIA's, and their parameters' are ours.
// NOLINTBEGIN(*-inconsistent-declaration-*, *-identifier-naming)
extern "C" {

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return LibraryCall(__func__, [&](Device& device) {
    device.streams.CheckUnsafeCall();
    device.allocator.Take(kHandleBytes);
    Create(handle, Handle());
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return LibraryCall(__func__, [&](Device& device) {
    device.streams.WaitForAll();
    delete &Open<Handle>(handle);
    device.allocator.Give(kHandleBytes);
  });
}

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_ALLOC_FAILED:
      return "CUBLAS_STATUS_ALLOC_FAILED";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "CUBLAS_STATUS_NOT_SUPPORTED";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "CUBLAS_STATUS_EXECUTION_FAILED";
    default:
      return "unknown status";
  }
}

const char* cublasLtGetStatusString(cublasStatus_t status) { return cublasLtGetStatusName(status); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  return LibraryCall(__func__, [&](Device&) {
    if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) Unsupported("this precision");
    Create(operation, Operation());
  });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return LibraryCall(__func__, [&](Device&) { delete reinterpret_cast<Operation*>(operation); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  return LibraryCall(__func__, [&](Device&) {
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) {
      SetAttribute(Open<Operation>(operation).transpose_a, value, size);
    } else if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) {
      SetAttribute(Open<Operation>(operation).transpose_b, value, size);
    } else {
      Unsupported("attribute ", static_cast<int>(attribute));
    }
  });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns,
                                          int64_t leading_dimension) {
  return LibraryCall(__func__, [&](Device&) {
    Create(layout, Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns),
                          leading_dimension});
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return LibraryCall(__func__, [&](Device&) { delete reinterpret_cast<Layout*>(layout); });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return LibraryCall(__func__, [&](Device&) { Create(preference, Preference()); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return LibraryCall(__func__, [&](Device&) { delete reinterpret_cast<Preference*>(preference); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t opaque,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size) {
  return LibraryCall(__func__, [&](Device&) {
    Preference& preference = Open<Preference>(opaque);
    const int matrix = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
      SetAttribute(preference.max_workspace_bytes, value, size);
    } else if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) {
      SetAttribute(preference.reduction_schemes, value, size);
    } else if (matrix >= 0 && matrix < 4) {
      SetAttribute(preference.alignments[matrix], value, size);
      if (preference.alignments[matrix] == 0) Fail(cudaErrorInvalidValue, "the alignment is zero");
    } else {
      Unsupported("attribute ", static_cast<int>(attribute));
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int max_results,
    cublasLtMatmulHeuristicResult_t results[], int* num_results) {
  return LibraryCall(__func__, [&](Device& device) {
    if (max_results <= 0) Fail(cudaErrorInvalidValue, "no results were asked for");
    const Problem problem = ReadProblem(handle, operation, a, b, c, d);
    const std::vector<Algorithm> found = ChooseAlgorithms(problem, Open<Preference>(preference));
    const bool lacks_fp8 =
        !device.settings.has_fp8 || (device.settings.narrow_fp8 && problem.d.columns > 48);
    if (found.empty() || (problem.is_fp8() && lacks_fp8)) throw Refusal(cudaErrorNotSupported);
    *num_results = std::min<int>(max_results, found.size());
    for (int i = 0; i < *num_results; ++i) {
      results[i] = {};
      std::memcpy(&results[i].algo, &found[i], sizeof(Algorithm));
      Describe(found[i], problem, results[i]);
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* opaque,
                                       cublasLtMatmulHeuristicResult_t* result) {
  return LibraryCall(__func__, [&](Device& device) {
    const Problem problem = ReadProblem(handle, operation, a, b, c, d);
    const Algorithm algorithm = ReadAlgorithm(*opaque);
    const bool has_gap = device.settings.narrow_first_gemm && algorithm.IsFirstForManyColumns();
    if (!algorithm.Serves(problem) || (has_gap && problem.d.columns == 16))
      throw Refusal(cudaErrorNotSupported);
    Describe(algorithm, problem, *result);
  });
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* opaque,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    void* value, size_t size, size_t* written) {
  return LibraryCall(__func__, [&](Device&) {
    const Algorithm algorithm = ReadAlgorithm(*opaque);
    int32_t answer = algorithm.summation.splits;
    if (attribute == CUBLASLT_ALGO_CONFIG_ID) {
      answer = algorithm.id();
    } else if (attribute == CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME) {
      answer = answer > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE;
    } else if (attribute != CUBLASLT_ALGO_CONFIG_SPLITK_NUM) {
      Unsupported("attribute ", static_cast<int>(attribute));
    }
    if (size != 0 && size != sizeof(answer)) Fail(cudaErrorInvalidValue, "it has 4 bytes");
    if (size != 0) std::memcpy(value, &answer, size);
    if (written != nullptr) *written = sizeof(answer);
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return LibraryCall(__func__, [&](Device& device) {
    if (*static_cast<const float*>(beta) != 0) Unsupported("a beta other than zero");
    const Problem problem = ReadProblem(handle, operation, a_layout, b_layout, c_layout, d_layout);
    const Product product{problem,
                          algorithm == nullptr ? DefaultAlgorithm(problem, workspace_bytes)
                                               : ReadAlgorithm(*algorithm),
                          *static_cast<const float*>(alpha),
                          {AddressOf(a), AddressOf(b), AddressOf(c), AddressOf(d)},
                          AddressOf(workspace),
                          workspace_bytes};
    product.CheckArguments();
    const std::string name = Cat("GEMM ", product.algorithm.id());
    if (!device.loaded.contains(name)) device.streams.CheckMayLoad(name);
    device.LoadOnce(name, kAlgorithmCodeBytes);
    device.streams.Enqueue(stream, {[product, &device] { product.Run(device); }});
  });
}

}  // extern "C"
// NOLINTEND(*-inconsistent-declaration-*, *-identifier-naming)

}  // namespace cistern::gpusim
