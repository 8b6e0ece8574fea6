#pragma once

#include "scheduler/dialects/fields.h"
#include "scheduler/text/chat/chat_builder.h"

namespace cistern::anthropic {

// Reads `system` and `messages`. As in Anthropic's API, neighbours with one role become one turn.
absl::Status ReadMessages(Fields& body, ChatBuilder& builder);

}  // namespace cistern::anthropic
