#include "scheduler/dialects/chat_fields.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/tool_fields.h"
#include "scheduler/engine/request/validator.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

// Unset unless the call has OpenAI's form, with nothing but what OpenAI's clients add to it.
std::optional<PastCall> ToPastCall(JsonValue json) {
  Fields fields(json);
  Fields function(fields.Take("function"));
  PastCall call;
  fields.Read("id", call.id);
  fields.AllowNeutral({"type"}, {R"("function")"});
  fields.Ignore({"index"});
  function.Read("name", call.name);
  function.Read("arguments", call.arguments);
  function.Ignore({"parsed_arguments"});
  if (!fields.Finish().ok() || !function.Finish().ok() || call.name.empty()) return std::nullopt;
  return call;
}

// Calls in any other form go to the template as they are, since it may know that form.
absl::Status AddCalls(JsonValue calls, ChatBuilder& builder) {
  bool are_plain = calls.is(Type::kArray);
  for (const JsonValue call : calls) are_plain = are_plain && ToPastCall(call).has_value();
  if (!are_plain) return builder.AddField("tool_calls", calls);
  for (const JsonValue call : calls) RETURN_IF_ERROR(builder.AddToolCall(*ToPastCall(call)));
  return absl::OkStatus();
}

// A client sends back an assistant's message as it got it, with what its library added.
absl::Status AddAssistantFields(Fields& fields, ChatBuilder& builder) {
  fields.Ignore({"parsed", "annotations"});
  JsonValue reasoning = fields.Take("reasoning_content");
  const JsonValue other_name = fields.Take("reasoning");
  if (reasoning.is(Type::kNull)) reasoning = other_name;
  if (!reasoning.is(Type::kNull)) RETURN_IF_ERROR(builder.AddField("reasoning_content", reasoning));
  const JsonValue calls = fields.Take("tool_calls");
  return calls.is(Type::kNull) ? absl::OkStatus() : AddCalls(calls, builder);
}

absl::Status AddMessage(Fields fields, ChatBuilder& builder) {
  std::optional<std::string> role;
  fields.Read("role", role);
  if (!role) fields.Update(FieldError(fields.PathOf("role"), "is required"));
  fields.Refuse({"audio"}, {"null"});
  fields.Refuse({"images"}, {"[]"});
  JsonValue content = fields.Take("content");
  // An assistant that declined to answer has its words in `refusal`.
  if (content.is(Type::kNull)) content = fields.Take("refusal");
  if (!role) return fields.Finish();

  std::optional<std::string> text;
  if (!content.is(Type::kNull)) {
    ASSIGN_OR_RETURN(text, ToText(content, fields, "content"));
  }
  const bool is_assistant = role == "assistant";
  RETURN_IF_ERROR(builder.AddMessage(*std::move(role), std::move(text)));
  if (is_assistant) RETURN_IF_ERROR(AddAssistantFields(fields, builder));
  for (const auto& [name, value] : fields.TakeRest()) {
    // A message whose text is under a wrong name, such as "parts", would otherwise be empty.
    const bool may_be_text = name != "name" && name != "tool_call_id" && name != "tools";
    if (content.is(Type::kNull) && !is_assistant && may_be_text) {
      fields.Update(FieldError(fields.PathOf("content"), "is required"));
    }
    RETURN_IF_ERROR(builder.AddField(name, value));
  }
  return fields.Finish();
}

absl::StatusOr<Chat> BuildChat(JsonValue messages, Fields& body, int64_t body_bytes) {
  if (messages.is(Type::kNull)) return FieldError("messages", "is required");
  if (!messages.is(Type::kArray)) return WrongType(messages, "messages", "a list");
  ChatBuilder builder(body_bytes);
  RETURN_IF_ERROR(builder.ReserveMessages(messages.CountItems()));
  int index = 0;
  for (const JsonValue item : messages) {
    RETURN_IF_ERROR(AddMessage(body.Inner(item, fmt::format("messages[{}]", index++)), builder));
  }
  RETURN_IF_ERROR(ReadTools(body, builder));
  return FinishChat(std::move(builder), body);
}

// How Mistral's, DeepSeek's and Moonshot's clients ask to go on with the last message.
bool EndsWithPrefix(const Chat& chat) {
  if (chat.messages.empty()) return false;
  return std::ranges::any_of(std::array{"prefix", "partial"}, [&](const char* name) {
    const jinja::Value* flag = jinja::Find(chat.messages.back().other_fields, name);
    return flag != nullptr && flag->is(jinja::Value::Kind::kBool) && flag->as_bool();
  });
}

void ReadReasoningEffort(Fields& fields, Chat& chat) {
  // Other servers' ways to say "none".
  const bool flag_is_off = fields.AllowNeutral({"enable_thinking", "think"}, {"false"});
  const bool object_is_off = fields.AllowNeutral(
      {"thinking", "reasoning"},
      {R"({"type":"disabled"})", R"({"effort":"none"})", R"({"enabled":false})"});
  if (flag_is_off || object_is_off) chat.reasoning_effort = "none";
  ReadEffort(fields, "reasoning_effort", chat);
}

}  // namespace

absl::StatusOr<std::string> ToText(JsonValue content, const Fields& parent, std::string_view name) {
  const std::string path = parent.PathOf(name);
  if (content.is(Type::kString)) return content.AsString();
  if (!content.is(Type::kArray)) return WrongType(content, path, "a string or a list of parts");
  std::string text;
  text.reserve(content.text().size());
  int index = 0;
  for (const JsonValue item : content) {
    Fields part = parent.Inner(item, fmt::format("{}[{}]", path, index));
    const char* key = part.AllowNeutral({"type"}, {R"("refusal")"}) ? "refusal" : "text";
    part.Refuse({"type"}, {R"("text")", R"("input_text")", R"("output_text")"});
    part.Ignore({"cache_control", "prompt_cache_breakpoint", "annotations", "citations", "logprobs",
                 "parsed"});
    const JsonValue part_text = part.Take(key);
    RETURN_IF_ERROR(part.Finish());
    if (!part_text.is(Type::kString)) return WrongType(part_text, part.PathOf(key), "a string");
    if (index++ > 0) text += '\n';
    part_text.AppendString(text);
  }
  return text;
}

void ReadEffort(Fields& fields, std::string_view name, Chat& chat) {
  fields.Read(name, chat.reasoning_effort);
  if (std::ssize(chat.reasoning_effort) > kMaxLabelBytes) {
    fields.Update(InvalidField(fields.PathOf(name), "is longer than {} bytes", kMaxLabelBytes));
  }
}

absl::StatusOr<Chat> FinishChat(ChatBuilder builder, Fields& fields) {
  constexpr std::string_view kKwargs = "chat_template_kwargs";
  if (const JsonValue kwargs = fields.Take(kKwargs); !kwargs.is(Type::kNull)) {
    if (!kwargs.is(Type::kObject)) return WrongType(kwargs, kKwargs, "an object");
    RETURN_IF_ERROR(builder.SetTemplateKwargs(kwargs, kKwargs));
  }
  ASSIGN_OR_RETURN(Chat chat, std::move(builder).Finish());
  fields.Read("add_generation_prompt", chat.add_generation_prompt);
  chat.continue_final_message = EndsWithPrefix(chat) && !chat.add_generation_prompt.value_or(false);
  fields.Read("continue_final_message", chat.continue_final_message);
  return chat;
}

Chat ReadChat(JsonValue messages, Fields& fields, int64_t body_bytes) {
  absl::StatusOr<Chat> built = BuildChat(messages, fields, body_bytes);
  fields.Update(built.status());
  Chat chat = std::move(built).value_or(Chat());
  ReadToolChoice(fields, chat.tool_use);
  ReadReasoningEffort(fields, chat);
  fields.Refuse({"functions", "documents"}, {"[]"});
  return chat;
}

}  // namespace cistern
