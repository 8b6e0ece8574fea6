#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>

#include "common/status.h"
#include "scheduler/engine/request/generation.h"
#include "scheduler/engine/request/reply_size.h"
#include "scheduler/engine/request/request_draft.h"
#include "scheduler/engine/services.h"

namespace cistern {

// What the caller will hold for a request until it drops the Generation.
using ReplyBytes = absl::FunctionRef<ReplySize(const ValidRequest&)>;

// The only way into the engine, for HTTP, gRPC and batch rows alike. It validates the draft,
// charges the memory of the request and its reply, and queues it. `body_bytes` is the size of the
// message that the draft was parsed from.
//
// Tokenising can be slow, so a server calls this through Intake. field_error.h lists the refusals.
absl::StatusOr<Generation> Submit(const Services& services, RequestDraft draft, int64_t body_bytes,
                                  ReplyBytes reply_bytes, Generation::Listener listener);

}  // namespace cistern
