// From a JSON body to a request that the engine runs, for HTTP and for the rows of a batch. That
// takes two calls, so that the body can be freed between them. Both can be slow.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "scheduler/dialects/dialect.h"
#include "scheduler/engine/services.h"

namespace cistern {

struct Accepted {
  Generation generation;  // First, so that its charge is released after the writer is freed.
  std::unique_ptr<ReplyWriter> writer;
};

absl::StatusOr<ParsedRequest> ParseBody(const Services& services, const Dialect& dialect,
                                        std::string_view body);

// Calls Submit with what writing JSON will hold. `transport_bytes` is any more that the caller
// holds for the reply.
absl::StatusOr<Accepted> Accept(const Services& services, ParsedRequest request, int64_t body_bytes,
                                Generation::Listener listener, int64_t transport_bytes = 0);

}  // namespace cistern
