#include "worker/runtime/loaded_model.h"

#include <utility>

#include "common/model/checkpoint.h"
#include "common/model/memory/device_needs.h"
#include "common/model/memory/worker_memory.h"
#include "common/model/shard.h"
#include "worker/model/weight_loader.h"
#include "worker/runtime/host_arena.h"
#include "worker/runtime/range_checks.h"

namespace cistern {
namespace {

absl::Status CheckDeviceRuns(const Device& device, const ModelLayout& model,
                             const Capacity& capacity) {
  if (capacity.device != device.kind) {
    return Invalid("the plan is not for this worker's device, {}", device.name);
  }
  const DeviceNeeds& needs = NeedsOf(device.kind);
  if (!needs.RunsTypes(model.spec, capacity)) {
    return Invalid("{} cannot run this model with the plan's activation type and KV format",
                   device.name);
  }
  return needs.CheckRuns(model.spec);
}

}  // namespace

DecoderBuffers BuffersIn(std::span<std::byte> arena, const ArenaLayout& layout,
                         const Capacity& capacity) {
  return {.hidden = layout.hidden.In(arena),
          .operand = layout.operand.In(arena),
          .projected = layout.projected.In(arena),
          .angles = layout.angles.In(arena),
          .logits_tile = layout.logits_tile.In<float>(arena),
          .pool_tokens = layout.pool_tokens.In<TokenId>(arena),
          .kv_pool = layout.kv_pool.In(arena),
          .activation_dtype = capacity.activation_dtype,
          .kv_format = capacity.kv_format};
}

absl::StatusOr<std::unique_ptr<LoadedModel>> LoadModel(const std::filesystem::path& dir,
                                                       const Capacity& capacity, int rank,
                                                       const Device& device) {
  RETURN_IF_ERROR(CheckCapacity(capacity));
  ASSIGN_OR_RETURN(const ModelLayout whole, InspectModel(dir));
  ASSIGN_OR_RETURN(const ModelLayout model, ShardOf(whole, rank, capacity.num_ranks));
  RETURN_IF_ERROR(CheckDeviceRuns(device, model, capacity));
  if (capacity.max_model_len > model.spec.max_position_embeddings) {
    return Invalid("the plan's context of {} tokens is over the model's, {}",
                   capacity.max_model_len, model.spec.max_position_embeddings);
  }

  const ArenaLayout layout = LayOutArena(model, capacity);
  const AccountingLayout accounting_layout = LayOutAccounting(capacity);
  ASSIGN_OR_RETURN(std::unique_ptr<Arena> arena, device.make_arena(layout.releasable));
  ASSIGN_OR_RETURN(std::unique_ptr<Arena> accounting_memory,
                   MakeHostArena({.offset = accounting_layout.size_bytes}));
  ASSIGN_OR_RETURN(
      std::unique_ptr<Backend> backend,
      device.make_backend(model.spec, capacity, layout.backend_scratch.In(arena->bytes()),
                          Peers{rank, capacity.num_ranks, layout.collectives.In(arena->bytes())}));
  ASSIGN_OR_RETURN(ModelWeights weights, LoadWeights(model, capacity, arena->bytes(), *backend));
  const WeightDigest digest = weights.digest;

  Decoder decoder(model.spec, std::move(weights), BuffersIn(arena->bytes(), layout, capacity),
                  *backend);
  RETURN_IF_ERROR(decoder.Prepare());
  const SequenceAccounting accounting(accounting_memory->bytes(), accounting_layout, capacity,
                                      model.spec.vocab_size);
  StepRunner runner(accounting_memory->bytes(), accounting_layout, capacity, std::move(decoder));
  return std::make_unique<LoadedModel>(dir, capacity, rank, layout.releasable.bytes, digest,
                                       std::move(arena), std::move(accounting_memory),
                                       std::move(backend), accounting, std::move(runner));
}

}  // namespace cistern
