#pragma once

#include "common/status.h"
#include "scheduler/server/planned_model.h"

namespace cistern {

struct PlanFlags {
  ModelFlags model;
  bool json = false;
};

// `cistern plan`. A plan for a larger machine than this one is printed, with a notice.
absl::Status RunPlan(const PlanFlags& flags);

}  // namespace cistern
