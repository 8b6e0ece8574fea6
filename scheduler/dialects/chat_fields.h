#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "scheduler/dialects/fields.h"
#include "scheduler/text/chat/chat_builder.h"

namespace cistern {

// Reads `messages`, which the caller has taken, the tools, and the fields that say how to render
// them. A chat over ChatBuilder's budget is OUT_OF_RANGE. Errors go to `fields`.
Chat ReadChat(JsonValue messages, Fields& fields, int64_t body_bytes);

// The part of ReadChat for an API that has its own form of messages: `chat_template_kwargs`,
// `add_generation_prompt` and `continue_final_message`. It also finishes the chat.
absl::StatusOr<Chat> FinishChat(ChatBuilder builder, Fields& fields);

// `content` is `parent`'s field `name`: a string, or text parts, which are joined with newlines as
// vLLM joins them.
absl::StatusOr<std::string> ToText(JsonValue content, const Fields& parent, std::string_view name);

// Reads the field `name` as the chat's reasoning effort. Errors go to `fields`.
void ReadEffort(Fields& fields, std::string_view name, Chat& chat);

}  // namespace cistern
