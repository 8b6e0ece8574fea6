#pragma once

#include <string>
#include <vector>

#include "common/memory_plan.h"

namespace cistern {

// A table of the parts, followed by the capacity and the limits that they allow.
std::string PlanAsTable(const MemoryPlan& plan);

// One line, with sizes in bytes.
std::string PlanAsJson(const MemoryPlan& plan, const std::vector<std::string>& assumptions);

}  // namespace cistern
