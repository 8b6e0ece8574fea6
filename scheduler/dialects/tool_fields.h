// The fields of OpenAI's APIs that offer tools.
#pragma once

#include <cstdint>
#include <string_view>

#include "scheduler/dialects/fields.h"
#include "scheduler/text/chat/chat_builder.h"

namespace cistern {

// Where a function's name and other fields are.
enum class FunctionForm : uint8_t {
  kNested,  // {"type": "function", "function": {"name": ...}}, as in chat completions.
  kFlat,    // {"type": "function", "name": ...}, as in responses.
};

// Reads and finishes a function, whose field `schema_name` has its parameters.
absl::StatusOr<Tool> ToTool(Fields& function, std::string_view schema_name);

// Reads `tools`.
absl::Status ReadTools(Fields& body, ChatBuilder& builder,
                       FunctionForm form = FunctionForm::kNested);

// Reads `tool_choice` and `parallel_tool_calls`. Errors go to `body`.
void ReadToolChoice(Fields& body, ToolUse& tool_use, FunctionForm form = FunctionForm::kNested);

}  // namespace cistern
