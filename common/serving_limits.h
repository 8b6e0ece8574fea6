#pragma once

#include <chrono>
#include <cstdint>
#include <limits>

#include "common/units.h"

namespace cistern {

// Bodies up to this size are small: they have their own intake thread and reserved memory.
inline constexpr int64_t kSmallBodyBytes = 64 * kKiB;

// A body is charged only once it is whole or this much of it has come, so a sender that stalls
// sooner holds no body memory.
inline constexpr int64_t kFirstBodyBytes = 2 * kKiB;

// Bounds on what clients can make the scheduler hold. The memory plan counts each of them.
struct ServingLimits {
  int64_t max_request_bytes = 4 * kMiB;      // One HTTP body or gRPC message.
  int64_t request_memory_bytes = 48 * kMiB;  // Tokens and unread output of accepted requests.
  int max_http_connections = 2048;
  int max_grpc_connections = 256;
  int max_grpc_calls = 1280;       // Over all connections.
  int max_queued_requests = 4096;  // Accepted, and not yet given any blocks.
  bool tls = false;                // It makes every connection larger.

  // All that the grammar process may hold. With 0 there is none, and no request is constrained.
  int64_t grammar_process_bytes = 0;

  // This many connections on each port get large ("wide") socket buffers, and the rest small ones.
  int max_wide_connections = std::numeric_limits<int>::max();

  // How long a client may take to send its request, or leave a piece of its reply unread.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(30);

  // The memory for bodies that are being read or parsed: enough for three of the largest, and a
  // remainder that is reserved for small bodies of known size.
  int64_t body_memory_bytes() const { return 3 * max_request_bytes + max_request_bytes / 2; }
};

}  // namespace cistern
