#include "scheduler/dialects/openai/chat_message.h"

#include <array>
#include <string_view>
#include <utility>
#include <variant>

#include "scheduler/dialects/choice_text.h"

namespace cistern::openai {
namespace {

// vLLM's name, and DeepSeek's and SGLang's.
constexpr std::array<std::string_view, 2> kReasoningKeys = {"reasoning", "reasoning_content"};

// Which parts a choice has.
struct Parts {
  bool text = false;
  bool reasoning = false;
  bool calls = false;
};

// Writes a call's members, and leaves the string of its arguments open.
void BeginCall(JsonWriter& json, const ToolCallEvent& call) {
  json.Key("id").String(call.id).Key("type").String("function");
  json.Key("function").BeginObject().Key("name").String(call.name).Key("arguments").BeginString();
}

// Closes the arguments, the function and the call.
void EndCall(JsonWriter& json) { json.EndString().EndObject().EndObject(); }

// The first pass, which also finds out which others are needed.
ReplyCoroutine WriteContent(const ReplyContext& reply, int choice, Parts& parts,
                            std::optional<FinishEvent>& finish) {
  JsonWriter& json = reply.json;
  const auto note = [](bool& found) {
    found = true;
    return ReplyCoroutine();
  };
  const EventHandlers handlers{[&](const TextEvent& event) {
                                 if (!std::exchange(parts.text, true)) json.BeginString();
                                 return AddToLongString(json, event.text);
                               },
                               [&](const ReasoningEvent&) { return note(parts.reasoning); },
                               [&](const ToolCallEvent&) { return note(parts.calls); },
                               [&](const ToolArgumentsEvent&) { return note(parts.calls); },
                               [&](const FinishEvent& event) {
                                 finish = event;
                                 return ReplyCoroutine();
                               }};
  co_yield WritePass(json, reply.request(), choice, reply.generation.output(choice), handlers);
  if (parts.text) {
    json.EndString();
  } else if (parts.calls) {
    json.Null();
  } else {
    json.String("");
  }
}

ReplyCoroutine WriteReasoning(const ReplyContext& reply, int choice) {
  JsonWriter& json = reply.json;
  const EventHandlers handlers{
      [&](const ReasoningEvent& event) { return AddToLongString(json, event.text); },
      kSkipOtherEvents};
  json.BeginString();
  co_yield WritePass(json, reply.request(), choice, reply.generation.output(choice), handlers);
  json.EndString();
}

// For a choice that has at least one.
ReplyCoroutine WriteCalls(const ReplyContext& reply, int choice) {
  JsonWriter& json = reply.json;
  const EventHandlers handlers{
      [&](const ToolCallEvent& event) {
        if (event.index > 0) EndCall(json);
        BeginCall(json.BeginObject(), event);
        return ReplyCoroutine();
      },
      [&](const ToolArgumentsEvent& event) { return AddToLongString(json, event.text); },
      kSkipOtherEvents};
  json.BeginArray();
  co_yield WritePass(json, reply.request(), choice, reply.generation.output(choice), handlers);
  EndCall(json);
  json.EndArray();
}

ReplyCoroutine WriteReasoningDelta(JsonWriter& json, MessageOptions options,
                                   std::string_view text) {
  WriteEmptyContent(json, options);
  if (!options.include_reasoning) co_return;
  for (const std::string_view key : kReasoningKeys) co_yield WriteLongString(json.Key(key), text);
}

JsonWriter& BeginCallDelta(JsonWriter& json, int index) {
  return json.Key("tool_calls").BeginArray().BeginObject().Key("index").Int(index);
}

// Clients join the strings of a call's deltas, so its id and name are not repeated.
ReplyCoroutine WriteArgumentsDelta(JsonWriter& json, const ToolArgumentsEvent& event) {
  BeginCallDelta(json, event.index).Key("function").BeginObject().Key("arguments").BeginString();
  co_yield AddToLongString(json, event.text);
  EndCall(json);
  json.EndArray();
}

}  // namespace

ReplyCoroutine WriteMessage(const ReplyContext& reply, MessageOptions options, int choice,
                            std::optional<FinishEvent>& finish) {
  JsonWriter& json = reply.json;
  Parts parts;
  json.Key("content");
  co_yield WriteContent(reply, choice, parts, finish);
  for (const std::string_view key : kReasoningKeys) {
    json.Key(key);
    if (parts.reasoning && options.include_reasoning) {
      co_yield WriteReasoning(reply, choice);
    } else {
      json.Null();
    }
  }
  if (parts.calls) {
    json.Key("tool_calls");
    co_yield WriteCalls(reply, choice);
  }
}

ReplyCoroutine WriteMessageDelta(JsonWriter& json, MessageOptions options, const OutputEvent& event,
                                 bool& has_answer) {
  const EventHandlers handlers{
      [&](const TextEvent& text) {
        has_answer = true;
        return WriteLongString(json.Key("content"), text.text);
      },
      [&](const ReasoningEvent& more) { return WriteReasoningDelta(json, options, more.text); },
      [&](const ToolCallEvent& call) {
        has_answer = true;
        BeginCall(BeginCallDelta(json, call.index), call);
        EndCall(json);
        json.EndArray();
        return ReplyCoroutine();
      },
      [&](const ToolArgumentsEvent& more) { return WriteArgumentsDelta(json, more); },
      [&](const FinishEvent&) {
        if (has_answer) {
          WriteEmptyContent(json, options);
        } else {
          json.Key("content").String("");
        }
        return ReplyCoroutine();
      }};
  return std::visit(handlers, event);
}

void WriteEmptyContent(JsonWriter& json, MessageOptions options) {
  json.Key("content");
  if (options.allows_calls) {
    json.Null();
  } else {
    json.String("");
  }
}

}  // namespace cistern::openai
