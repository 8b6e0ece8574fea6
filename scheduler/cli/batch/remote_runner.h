#pragma once

#include <memory>

#include "scheduler/cli/batch/runner.h"
#include "scheduler/cli/client/client_options.h"

namespace cistern {

// Runs rows on a server, through RunBatchRow. Fails at once if there is none.
absl::StatusOr<std::unique_ptr<Runner>> MakeRemoteRunner(const ClientOptions& options);

}  // namespace cistern
