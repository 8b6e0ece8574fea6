#pragma once

#include <cstdint>

#include "common/status.h"

namespace cistern {

// Whether the worker on this port of 127.0.0.1 is running. The kernel accepts connections for one
// that is frozen, so this hangs up and waits for the worker to react. It needs no credentials.
absl::Status PingWorker(uint16_t port);

}  // namespace cistern
