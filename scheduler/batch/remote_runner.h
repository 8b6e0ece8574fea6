#pragma once

#include <chrono>
#include <memory>

#include "scheduler/batch/runner.h"
#include "scheduler/client/client_options.h"
#include "scheduler/server/shutdown.h"

namespace cistern {

// Runs rows on a server, through RunBatchRow. Fails at once if there is none. Begin waits up to
// `load_timeout` for a server that is loading its model. `shutdown` must outlive the runner.
absl::StatusOr<std::unique_ptr<Runner>> MakeRemoteRunner(const ClientOptions& options,
                                                         std::chrono::milliseconds load_timeout,
                                                         Shutdown& shutdown);

}  // namespace cistern
