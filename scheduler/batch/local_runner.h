#pragma once

#include <memory>

#include "scheduler/batch/runner.h"
#include "scheduler/server/hosted_model.h"

namespace cistern {

// Runs rows on an engine in this process, whose request memory holds the unread replies. The
// arguments must outlive it.
absl::StatusOr<std::unique_ptr<Runner>> MakeLocalRunner(const HostFlags& flags,
                                                        const PlannedModel& model,
                                                        Shutdown& shutdown, Log& log);

}  // namespace cistern
