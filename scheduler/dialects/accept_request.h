// From a JSON body to a request that the engine runs, for HTTP and for the rows of a batch.
#pragma once

#include <cstdint>
#include <string_view>

#include "scheduler/dialects/generation_request.h"
#include "scheduler/engine/services.h"

namespace cistern {

struct Accepted {
  Generation generation;
  ReplyFormat format;
};

// A request takes two calls, so that its body can be freed between them. Both can be slow.
absl::StatusOr<GenerationRequest> ParseBody(const Services& services, Dialect dialect,
                                            std::string_view body);
absl::StatusOr<Accepted> Accept(const Services& services, GenerationRequest request,
                                int64_t body_bytes, Generation::Listener listener);

}  // namespace cistern
