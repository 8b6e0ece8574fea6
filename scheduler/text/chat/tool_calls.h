// The tool calls in an assistant's message. A call is {"function": {"name", "arguments"}}, as in
// OpenAI's API, or that inner object alone.
#pragma once

#include <span>
#include <string_view>

#include "scheduler/text/chat/chat.h"

namespace cistern {

// Empty unless the message has a list `tool_calls`.
std::span<const jinja::Value> ToolCallsOf(const ChatMessage& message);

// The function's "name" or "arguments". Null if there is none.
const jinja::Value* FindFunctionField(const jinja::Value& call, std::string_view key);

// A copy of the call with another value in a field that FindFunctionField finds.
jinja::Value WithFunctionField(const jinja::Value& call, std::string_view key,
                               const jinja::Value& value);

// The most heap that WithFunctionField takes.
int64_t CallCopyBytes(const jinja::Value& call);

// Replaces the value of a key that `dict` has.
void Replace(jinja::Dict& dict, std::string_view key, const jinja::Value& value);

// As Replace, but adds the key if it is missing.
void Set(jinja::Dict& dict, std::string_view key, const jinja::Value& value);

}  // namespace cistern
