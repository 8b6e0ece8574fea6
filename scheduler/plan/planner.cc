#include "scheduler/plan/planner.h"

#include <algorithm>

#include "common/model/memory/cuda_needs.h"
#include "scheduler/plan/arithmetic.h"
#include "scheduler/plan/memory_parts.h"

namespace cistern {
namespace {

constexpr int kCpuStepTokens = 512;
constexpr int kGpuStepTokens = 2048;
constexpr int64_t kGpuLibraryBytes = kGiB;
constexpr int64_t kNcclLibraryBytes = kGiB;
constexpr int64_t kNcclHostBytes = 512 * kMiB;

}  // namespace

int Planner::LeastBlocks(int wanted_tokens) const {
  return BlocksFor(flags_.kv_cache_tokens.value_or(
      flags_.max_model_len.value_or(std::min(context_tokens(), wanted_tokens))));
}

MemoryPlan Planner::WithBlocks(int num_blocks, int percent) const {
  MemoryPlan plan{.capacity = CapacityWith(num_blocks)};
  plan.limits = Limits(plan.capacity, percent);
  CountMemory(shards_, flags_.ranks_are_remote, tokenizer_bytes_, machine_.gpu, plan);
  return plan;
}

Capacity Planner::CapacityWith(int num_blocks) const {
  Capacity capacity{.num_blocks = num_blocks,
                    .max_model_len = std::min(context_tokens(), num_blocks * kBlockSize),
                    .max_num_seqs = flags_.max_num_seqs,
                    .num_ranks = flags_.num_ranks,
                    .takes_masks = flags_.grammar_bytes > 0,
                    .quantization = flags_.quantization};
  if (machine_.gpu) {
    capacity.max_num_batched_tokens = flags_.max_num_batched_tokens.value_or(kGpuStepTokens);
    capacity.activation_dtype = flags_.dtype.value_or(CudaDType(model_));
    capacity.kv_format = flags_.kv_format == KvFormat::kF16 ? KvFormatOf(capacity.activation_dtype)
                                                            : flags_.kv_format;
    capacity.device = DeviceKind::kCuda;
    capacity.cuda = {.use_graphs = !flags_.enforce_eager,
                     .batch_invariant = flags_.batch_invariant,
                     .library_bytes = flags_.gpu_library_bytes.value_or(
                         kGpuLibraryBytes + (flags_.num_ranks > 1 ? kNcclLibraryBytes : 0)),
                     .host_library_bytes = flags_.host_library_bytes.value_or(
                         kCudaWarmUpBytes + (flags_.num_ranks > 1 ? kNcclHostBytes : 0))};
    const bool has_budget = flags_.memory_bytes || machine_.cgroup_bytes;
    capacity.cuda.host_is_bounded =
        flags_.host_library_bytes || (has_budget && !flags_.ranks_are_remote);
  } else {
    capacity.max_num_batched_tokens = flags_.max_num_batched_tokens.value_or(kCpuStepTokens);
    const int num_sharing = flags_.ranks_are_remote ? 1 : flags_.num_ranks;
    capacity.num_threads =
        flags_.num_threads.value_or(std::max(1, machine_.num_cpus / num_sharing));
    capacity.kv_format = flags_.kv_format;
    capacity.cpu_arithmetic = CpuArithmeticFor(model_, flags_);
  }
  return capacity;
}

ServingLimits Planner::Limits(const Capacity& capacity, int percent) const {
  ServingLimits limits{.tls = flags_.tls,
                       .grammar_process_bytes = flags_.grammar_bytes.value_or(0)};
  // A long context needs memory for a prompt that fills it, and for a full batch of whole replies.
  const int64_t context = capacity.max_model_len;
  limits.max_request_bytes = flags_.max_request_bytes.value_or(
      std::max(limits.max_request_bytes * percent / 100, 16 * context));
  limits.request_memory_bytes = flags_.request_memory_bytes.value_or(
      std::max(limits.request_memory_bytes, 8 * context * capacity.max_num_seqs) * percent / 100);
  limits.max_http_connections =
      flags_.max_http_connections.value_or(limits.max_http_connections * percent / 100);
  limits.max_grpc_connections =
      flags_.max_grpc_connections.value_or(limits.max_grpc_connections * percent / 100);
  limits.max_grpc_calls = flags_.max_grpc_calls.value_or(limits.max_grpc_calls * percent / 100);
  limits.max_queued_requests = flags_.max_queued_requests.value_or(limits.max_queued_requests);
  return limits;
}

}  // namespace cistern
