#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <optional>

#include "common/memory_plan.h"
#include "common/status.h"

namespace cistern {

// Chooses the grammar process's bound, unless a flag `wants` one. By default grammars take room
// only from the pool beyond one full context: if they would shorten the context or lower a limit
// on clients, the plan goes without them, and has a notice. `plan_with` makes the plan for a bound.
absl::StatusOr<MemoryPlan> PlanRoomForGrammars(
    std::optional<int64_t> wanted_bytes, int vocab_size, int64_t machine_bytes,
    absl::FunctionRef<absl::StatusOr<MemoryPlan>(int64_t grammar_bytes)> plan_with);

}  // namespace cistern
