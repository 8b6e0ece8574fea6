#pragma once

#include <cstdint>

#include "scheduler/dialects/fields.h"
#include "scheduler/text/chat/chat.h"

namespace cistern {

// Reads `messages`, which the caller has taken, the tools, and the fields that say how to render
// them. A chat over ChatBuilder's budget is OUT_OF_RANGE. Errors go to `fields`.
Chat ReadChat(JsonValue messages, Fields& fields, int64_t body_bytes);

}  // namespace cistern
