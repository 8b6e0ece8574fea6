#pragma once

#include <cstdint>

#include "common/status.h"
#include "scheduler/text/chat/chat.h"

namespace cistern::v1 {
class Chat;
}

namespace cistern::grpc_api {

// Moves the text out of `message`, which was part of a request of `body_bytes`. The parsed request
// holds `overhead_bytes` beside its text, which count against ChatBuilder's bound.
absl::StatusOr<Chat> ToChat(v1::Chat& message, int64_t body_bytes, int64_t overhead_bytes);

}  // namespace cistern::grpc_api
