#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/text/chat/tools.h"
#include "scheduler/text/jinja/value.h"

namespace cistern {

struct ChatMessage {
  std::string role;
  std::optional<std::string> content;
  jinja::Dict other_fields;  // name, tool_calls, tool_call_id, reasoning_content...
};

// The arguments of a tool call that came as the text of a JSON object.
struct ParsedArguments {
  size_t message = 0;
  size_t call = 0;  // Its index in the message's tool_calls.
  jinja::Value object;
};

// A conversation as a client sent it, before the model's template makes a prompt of it. Every API
// only fills this in, through a ChatBuilder. The defaults are here and the checks are in
// ChatEncoder, so that a chat gives the same tokens however it arrives.
struct Chat {
  // Whether the prompt ends by opening the assistant's turn.
  bool opens_reply() const { return add_generation_prompt.value_or(!continue_final_message); }

  std::vector<ChatMessage> messages;
  ToolUse tool_use;
  jinja::Dict template_kwargs;  // More variables for the template, `tools` among them.
  std::optional<bool> add_generation_prompt;  // As the client gave it. Use opens_reply().
  bool continue_final_message = false;        // End the prompt inside the last message.
  std::string reasoning_effort;               // Empty if unset.
  bool effort_is_hint = false;   // A model that does not reason takes the effort all the same.
  bool asks_to_reason = false;   // With no effort given: turn reasoning on, if it has a switch.
  bool splits_reasoning = true;  // If not, the reply's reasoning is part of its answer.
  std::vector<ParsedArguments> parsed_arguments;  // In order.
};

}  // namespace cistern
