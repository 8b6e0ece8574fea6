#pragma once

#include "scheduler/dialects/fields.h"
#include "scheduler/text/chat/chat_builder.h"

namespace cistern::responses {

// Reads `instructions` and `input` as messages.
absl::Status ReadInput(Fields& body, ChatBuilder& builder);

}  // namespace cistern::responses
