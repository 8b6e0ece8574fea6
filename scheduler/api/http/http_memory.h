// What HTTP can hold beyond its charges to RequestMemory, for the memory plan.
#pragma once

#include <cstdint>

#include "common/serving_limits.h"
#include "common/units.h"

namespace cistern {

// A connection's own state, and either a request's head or the unsent piece of a reply.
inline constexpr int64_t kHttpConnectionBytes = 10 * kKiB;

// For the text of the scrapes that are being written.
inline constexpr int64_t kScrapeBudgetBytes = 512 * kKiB;

// All connections at their worst, and the I/O thread's own buffers.
constexpr int64_t HttpMemoryBytes(const ServingLimits& limits) {
  return limits.max_http_connections * kHttpConnectionBytes + kScrapeBudgetBytes + 512 * kKiB;
}

// What TLS adds: a client's certificate and full buffers for every connection, and handshakes.
constexpr int64_t HttpTlsBytes(const ServingLimits& limits) {
  return limits.max_http_connections * (48 * kKiB) + 4 * kMiB;
}

// The most working memory that parsing one body into a RequestDraft takes, the body not included.
// Token ids take up to twice their text, and so do an echoed prompt and a chat.
constexpr int64_t HttpParseBytes(int64_t body_bytes) { return 2 * body_bytes + 4352 * kKiB; }

}  // namespace cistern
