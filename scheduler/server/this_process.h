// Settings of the `cistern` process itself.
#pragma once

#include "common/status.h"

namespace cistern {

// Raises the soft limit on open files. The usual 1,024 is fewer than the plan's connections.
void AllowAllOpenFiles();

// Makes SIGINT and SIGTERM exit with 0, until a Shutdown takes them over. Left to their default,
// they would do nothing to the first process of a container.
void ExitOnStopSignals();

// Sends this process SIGTERM once process `pid` has ended. PR_SET_PDEATHSIG would not do: it fires
// when the thread that started us ends, and only for a direct parent.
absl::Status StopWithProcess(int pid);

}  // namespace cistern
