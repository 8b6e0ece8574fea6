// Holds OpenSSL to the memory that the plan gives it. A peer decides how much OpenSSL allocates:
// nine bytes of a handshake can make it take 171 KiB. docs/memory.md has the measurements.
#pragma once

#include <cstdint>

#include "common/status.h"

namespace cistern {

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
