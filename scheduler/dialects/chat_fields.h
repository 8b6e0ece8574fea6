#pragma once

#include <cstdint>

#include "common/units.h"
#include "scheduler/dialects/fields.h"
#include "scheduler/text/chat/chat.h"

namespace cistern {

// What a chat's messages and template values may take, not counting the text of their strings.
constexpr int64_t ChatStructureBytes(int64_t body_bytes) { return body_bytes + 4 * kMiB; }

// Reads `messages`, which the caller has taken, and the fields that say how to render them. A chat
// over ChatStructureBytes is OUT_OF_RANGE. Errors go to `fields`.
Chat ReadChat(JsonValue messages, Fields& fields, int64_t body_bytes);

}  // namespace cistern
