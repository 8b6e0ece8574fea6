// An assistant's message that may have reasoning and tool calls: whole, or as a stream's deltas.
// Reasoning is given under both of the names that clients look for.
#pragma once

#include <optional>

#include "scheduler/dialects/dialect.h"

namespace cistern::openai {

struct MessageOptions {
  bool allows_calls = false;
  bool include_reasoning = true;
};

// The members of a whole reply's `message`, after its role. Sets `finish`.
ReplyCoroutine WriteMessage(const ReplyContext& reply, MessageOptions options, int choice,
                            std::optional<FinishEvent>& finish);

// The members of the `delta` for one event. OpenAI's clients add the deltas up to the same message
// as WriteMessage gives. `has_answer` says whether the choice has had text or a call.
ReplyCoroutine WriteMessageDelta(JsonWriter& json, MessageOptions options, const OutputEvent& event,
                                 bool& has_answer);

// Clients that offer no tools expect `content` to be a string in every delta. For those that do, it
// must stay null unless there is text.
void WriteEmptyContent(JsonWriter& json, MessageOptions options);

}  // namespace cistern::openai
