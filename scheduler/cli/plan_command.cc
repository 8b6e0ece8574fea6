#include "scheduler/cli/plan_command.h"

#include <cstdio>

#include "scheduler/cli/print.h"
#include "scheduler/plan/print_plan.h"

namespace cistern {

absl::Status RunPlan(const PlanFlags& flags) {
  ASSIGN_OR_RETURN(const PlannedModel model, PlanModel(flags.model, Purpose::kShow));
  const MemoryPlan& plan = model.plan;
  const auto note = [](const std::string& text) {
    std::fprintf(stderr, "Note: %s.\n", text.c_str());
  };
  if (flags.model.device != Device::kCpu && !model.device_summary.empty()) {
    note(model.device_summary);
  }
  for (const std::string& assumption : model.assumptions) note(assumption);
  for (const std::string& notice : model.layout.notices) note(notice);
  for (const std::string& notice : plan.notices) note(notice);
  return Print(flags.json ? PlanAsJson(plan, model.assumptions) : PlanAsTable(plan));
}

}  // namespace cistern
