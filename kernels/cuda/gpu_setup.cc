#include "kernels/cuda/gpu_setup.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <string>
#include <vector>

#include "common/os/system_limits.h"
#include "kernels/cuda/attention/attention_check.h"
#include "kernels/cuda/attention/kv_codes_check.h"

namespace cistern::cuda {

absl::StatusOr<GpuSetup> SetUpGpu(int ordinal, const ModelSpec& spec, const Capacity& capacity,
                                  std::span<std::byte> scratch, const Peers& peers) {
  const CudaScratchLayout layout = LayOutCudaScratch(spec, capacity);
  const std::span<std::byte> workspace = layout.workspace.In(scratch);
  const AttentionSpec& heads = spec.layers.front().mixer;  // Every layer has the same heads.
  GpuSetup setup = {.ordinal = ordinal,
                    .head_size = heads.head_size,
                    .capacity = capacity,
                    .peers = peers,
                    .attention_partials = layout.workspace.In<float>(scratch).data(),
                    .sampling_scratch = layout.scores.In<float>(scratch).data()};
  ASSIGN_OR_RETURN(setup.gpu, OpenGpu(ordinal));
  ASSIGN_OR_RETURN(setup.use_before, MeasureMemoryUse(setup.gpu));
  ASSIGN_OR_RETURN(setup.multiplier, Multiplier::Open(workspace, capacity.cuda.batch_invariant));
  // The probe measured host memory after starting cuBLAS, so do the same.
  setup.use_before.host_bytes = ResidentBytes(getpid());
  ASSIGN_OR_RETURN(setup.queue, StepQueue::Open(spec, capacity, scratch));
  const Mirror check_room = {setup.queue.pinned(), workspace.data()};
  RETURN_IF_ERROR(CheckKvCodes(setup.queue.stream(), capacity.activation_dtype, capacity.kv_format,
                               heads.head_size, check_room));
  ASSIGN_OR_RETURN(
      setup.attention,
      ChooseAttention(setup.queue.stream(), BestAttentionFor(setup.gpu, capacity.kv_format),
                      capacity.activation_dtype, capacity.kv_format, spec, check_room));
  if (setup.attention != AttentionKernels::kPlain && !capacity.cuda.batch_invariant) {
    RETURN_IF_ERROR(setup.multiplier.UseOwnKernels(
        setup.queue.stream(), setup.gpu, capacity.activation_dtype, setup.queue.pinned()));
  }
  setup.multiplier.UseForQuantized({setup.gpu, capacity, scratch.subspan(layout.size_bytes())});
  // Cutting a context changes the bits, so a batch-invariant back end never does.
  const int64_t partials_bytes = capacity.cuda.batch_invariant ? 0 : layout.workspace.bytes;
  setup.queue.CutContextsBy(
      CutRulesFor(setup.attention, heads, setup.gpu.num_multiprocessors, partials_bytes));
  return setup;
}

BackendReport ReportOf(const GpuSetup& setup, const LibraryMemory& libraries) {
  const Capacity& capacity = setup.capacity;
  std::vector<std::string> warnings = libraries.warnings;
  if (setup.attention == AttentionKernels::kPlain) {
    warnings.emplace_back(
        "tensor-core attention gave wrong results on this GPU, so a far slower plain kernel runs "
        "in its place");
  } else if (setup.attention != BestAttentionFor(setup.gpu, capacity.kv_format)) {
    warnings.emplace_back(
        "Hopper's attention kernel gave wrong results on this GPU, so the slower portable one "
        "runs in its place");
  }
  if (setup.multiplier.rejected_hopper()) {
    warnings.emplace_back(
        "Hopper's matmul kernel gave wrong results on this GPU, so slower ones run in its place");
  }
  std::ranges::copy(setup.multiplier.quantized().warnings(), std::back_inserter(warnings));
  return {.description = fmt::format("CUDA, {}, {}, {} attention, {}{}", setup.gpu.name,
                                     NameOf(capacity.activation_dtype),
                                     NameOf(setup.attention, setup.head_size),
                                     capacity.cuda.use_graphs ? "graphs" : "no graphs",
                                     capacity.cuda.batch_invariant ? ", batch-invariant" : ""),
          .warning = fmt::format("{}", fmt::join(warnings, "; ")),
          .memory =
              fmt::format("CUDA's libraries took {} MiB on the GPU and {} MiB on the host",
                          CeilDiv(libraries.gpu_bytes, kMiB), CeilDiv(libraries.host_bytes, kMiB))};
}

}  // namespace cistern::cuda
