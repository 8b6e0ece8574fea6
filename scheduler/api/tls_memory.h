// Holds OpenSSL to the memory that the plan gives it. A peer decides how much OpenSSL allocates:
// nine bytes of a handshake can make it take 171 KiB. docs/memory.md has the measurements.
#pragma once

#include <cstdint>

#include "common/status.h"

namespace cistern {

// Takes over OpenSSL's allocations, without which the rest have no effect. Fails if OpenSSL has
// already allocated.
absl::Status TakeOverTlsHeap();

// From now on OpenSSL gets no buffer larger than an honest handshake needs, so a dishonest one
// fails.
void LimitTlsBuffers();

// Also refuses the calling thread a buffer that would take its total past `bytes`. That fails a
// handshake, and never an established connection. Not for the gRPC library's threads: it aborts.
void LimitThreadTlsHeap(int64_t bytes);

// Whether the thread's limit allows some more handshakes. True if there is no limit.
bool ThreadTlsHeapHasRoom();

// Whether small allocations, which are never refused, have taken the thread past its limit.
bool ThreadTlsHeapIsFull();

}  // namespace cistern
