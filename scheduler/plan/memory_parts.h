#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/memory_plan.h"
#include "common/model/checkpoint.h"
#include "scheduler/plan/gpu.h"

namespace cistern {

// Fills in the plan's parts, from its capacity and limits: every byte that the scheduler and the
// worker of each shard can have resident at those sizes, on their hosts and on GPUs. Each
// component states its own worst case, beside the code that bounds it; this adds them up. No total
// shrinks when a size grows.
void CountMemory(std::span<const ModelLayout> shards, bool ranks_are_remote,
                 int64_t tokenizer_bytes, const std::optional<Gpu>& gpu, MemoryPlan& plan);

}  // namespace cistern
