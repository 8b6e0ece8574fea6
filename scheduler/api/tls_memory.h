// What TLS adds to the connections of both ports, and what holds it to that. A peer decides how
// much OpenSSL allocates: nine bytes of a handshake can make it take 171 KiB. docs/memory.md has
// the measurements.
#pragma once

#include <cstdint>

#include "common/serving_limits.h"
#include "common/status.h"
#include "common/units.h"
#include "scheduler/api/grpc/grpc_memory.h"

namespace cistern {

// Every connection with a client's certificate and full buffers, and room for handshakes.
constexpr int64_t HttpTlsBytes(const ServingLimits& limits) {
  return limits.max_http_connections * (48 * kKiB) + 4 * kMiB;
}

// Every connection in a handshake, and room for costly ones that grows with the limit on calls.
constexpr int64_t GrpcTlsBytes(const ServingLimits& limits) {
  return limits.max_grpc_connections * (160 * kKiB) +
         (limits.max_grpc_calls + MaxControlCalls(limits)) * (8 * kKiB) + 2 * kMiB;
}

// Takes over OpenSSL's allocations, for the rest to have any effect. Fails once it has made one.
absl::Status TakeOverTlsHeap();

// From now on it gets no buffer larger than an honest handshake needs, so a dishonest one fails.
void LimitTlsBuffers();

// Also refuses the calling thread a buffer that would take its total past `bytes`. That fails a
// handshake, and never an established connection. Not for the gRPC library's threads: it aborts.
void LimitThreadTlsHeap(int64_t bytes);

// Whether that leaves room for some more handshakes. True if there is no limit.
bool ThreadTlsHeapHasRoom();

// Whether small allocations, which are never refused, have taken the thread past its limit.
bool ThreadTlsHeapIsFull();

}  // namespace cistern
