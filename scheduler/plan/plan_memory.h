#pragma once

#include <cstdint>

#include "common/memory_plan.h"
#include "common/model/checkpoint.h"
#include "common/status.h"
#include "scheduler/plan/machine.h"
#include "scheduler/plan/planner.h"

namespace cistern {

// Counts every byte, and gives the KV pool what the budgets have left. A budget that is too small
// is refused with the sum and the smallest one that works. If the machine has a GPU, the plan
// gives each rank a GPU like it.
absl::StatusOr<MemoryPlan> PlanMemory(const ModelLayout& model, int64_t tokenizer_bytes,
                                      const SizingFlags& flags, const Machine& machine);

// Fails if the plan could not be granted here, as when --memory is over the cgroup's limit,
// --gpu-memory is over what the GPU has free, or /dev/shm is too small for NCCL.
absl::Status CheckFitsMachine(const MemoryPlan& plan, const Machine& machine);

}  // namespace cistern
