// Limits the number of connections to what the kernel lets the server have. Each connection takes
// file descriptors, and socket buffers, which a cgroup counts although they are in no process's
// RSS.
#pragma once

#include <cstdint>

#include "common/memory_plan.h"
#include "scheduler/plan/machine.h"

namespace cistern {

// What a cgroup with this limit leaves for resident memory, after socket buffers and page tables.
int64_t BudgetWithin(int64_t cgroup_bytes);

// Lowers the plan's limits on connections as far as they must go, with a notice for each cause, and
// says how many get wide socket buffers. Does not count the plan's parts again.
void FitConnections(const Machine& machine, MemoryPlan& plan);

}  // namespace cistern
