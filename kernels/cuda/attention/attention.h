// Paged attention, as Backend describes it, by one of three sets of kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string_view>

#include "common/model/layer_spec.h"
#include "kernels/cuda/attention/context_cuts.h"
#include "kernels/views.h"

namespace cistern::cuda {

// Fastest first.
enum class AttentionKernels : uint8_t {
  kHopper,    // For compute capability 9.0 and 16-bit pools. Other heads go to the portable ones.
  kPortable,  // On the tensor cores of any GPU.
  kPlain,     // With no tensor cores and no shared memory, to check the others against.
};

struct AttentionArgs {
  constexpr int num_heads() const { return out.cols / kv.head_size; }
  constexpr int group_size() const { return num_heads() / kv.num_kv_heads; }

  BatchPlan plan;
  Tensor qkv;
  KvLayer kv;
  AttentionRules rules;
  bool batch_invariant = false;  // Then the plan must have no cuts.
  float* partials = nullptr;
  Tensor out;  // Rows that are padding get zeros.
};

// The name of the kernels that do the prefill for heads of this size.
std::string_view NameOf(AttentionKernels kernels, int head_size);

// Raises the kernels' limit on shared memory. Call it once on each device.
cudaError_t PrepareAttention(AttentionKernels kernels, DType dtype, KvFormat format);

// The caller checks cudaGetLastError.
void Attention(cudaStream_t stream, AttentionKernels kernels, const AttentionArgs& args);

// The rules for cutting this model's contexts into pieces, given `partials_bytes` for partial
// results. If that is zero, nothing is cut.
CutRules CutRulesFor(AttentionKernels kernels, const AttentionSpec& spec, int num_multiprocessors,
                     int64_t partials_bytes);

}  // namespace cistern::cuda
