// The fields of OpenAI's chat API that offer tools.
#pragma once

#include "scheduler/dialects/fields.h"
#include "scheduler/text/chat/chat_builder.h"

namespace cistern {

// Reads `tools`.
absl::Status ReadTools(Fields& body, ChatBuilder& builder);

// Reads `tool_choice` and `parallel_tool_calls`. Errors go to `body`.
void ReadToolChoice(Fields& body, ToolUse& tool_use);

}  // namespace cistern
