#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/memory_plan.h"
#include "common/model/checkpoint.h"
#include "scheduler/plan/machine.h"

namespace cistern {

// The flags that decide the plan. The planner chooses whatever is unset.
struct SizingFlags {
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> gpu_memory_bytes;
  std::optional<int> kv_cache_tokens;
  KvFormat kv_format = KvFormat::kF16;  // On a GPU, that means the model's 16-bit type.
  std::optional<DType> dtype;           // Of the activations in matrix products.
  Quantization quantization = Quantization::kNone;
  std::string named_method;  // The value of --quantization, if that may name a checkpoint's method.
  std::optional<int> max_model_len;
  int max_num_seqs = 256;
  std::optional<int> max_num_batched_tokens;
  std::optional<int> num_threads;
  int num_ranks = 1;
  bool ranks_are_remote = false;

  std::optional<int64_t> gpu_library_bytes;
  std::optional<int64_t> host_library_bytes;
  bool enforce_eager = false;
  bool batch_invariant = false;

  std::optional<int64_t> max_request_bytes;
  std::optional<int64_t> request_memory_bytes;
  std::optional<int> max_http_connections;
  std::optional<int> max_grpc_connections;
  std::optional<int> max_grpc_calls;
  std::optional<int> max_queued_requests;
  std::optional<int64_t> grammar_bytes;
  bool tls = false;
};

// Makes plans that differ only in the size of the pool, and in the percentage of the default limits
// that clients get. It fills in every other default, and knows no budget.
class Planner {
 public:
  // `shards` is the model's shard for each rank. The references must outlive it.
  Planner(const ModelLayout& model, const std::vector<ModelLayout>& shards, int64_t tokenizer_bytes,
          const SizingFlags& flags, const Machine& machine)
      : model_(model),
        shards_(shards),
        tokenizer_bytes_(tokenizer_bytes),
        flags_(flags),
        machine_(machine) {}

  int context_tokens() const { return flags_.max_model_len.value_or(model_.spec.default_context); }

  // The smallest pool that the flags allow. If they set no length, it holds `wanted_tokens`, or the
  // model's context if that is shorter.
  int LeastBlocks(int wanted_tokens) const;

  // `percent` scales those limits on clients that no flag sets.
  MemoryPlan WithBlocks(int num_blocks, int percent = 100) const;

 private:
  Capacity CapacityWith(int num_blocks) const;
  ServingLimits Limits(const Capacity& capacity, int percent) const;

  const ModelLayout& model_;
  const std::vector<ModelLayout>& shards_;
  int64_t tokenizer_bytes_;
  const SizingFlags& flags_;
  const Machine& machine_;
};

}  // namespace cistern
