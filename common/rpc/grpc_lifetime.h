#pragma once

#include <grpc/grpc.h>

namespace cistern {

// gRPC shuts itself down with its last channel or server. If a write has lately had to wait for a
// socket, that blocks for up to ten seconds, until a spare poller times out. This prevents it, and
// leaves gRPC's threads to end with the process. It starts those threads, if nothing has yet.
inline void KeepGrpcUntilExit() { grpc_init(); }

}  // namespace cistern
