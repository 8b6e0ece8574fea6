#include "scheduler/dialects/chat_fields.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/template_values.h"
#include "scheduler/engine/request/validator.h"
#include "scheduler/text/chat/tool_calls.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

constexpr int64_t kValueBytes = TemplateValueReader::kValueBytes;
constexpr int64_t kMessageBytes = TemplateValueReader::kMessageBytes;

// A string, or text parts, which are joined with newlines as vLLM joins them.
absl::StatusOr<std::string> ToContent(JsonValue content, const Fields& message) {
  const std::string path = message.PathOf("content");
  if (content.is(Type::kString)) return content.AsString();
  if (!content.is(Type::kArray)) return WrongType(content, path, "a string or a list of parts");
  std::string text;
  text.reserve(content.text().size());
  int index = 0;
  for (const JsonValue item : content) {
    Fields part = message.Inner(item, fmt::format("{}[{}]", path, index));
    const char* key = part.AllowNeutral({"type"}, {R"("refusal")"}) ? "refusal" : "text";
    part.Refuse({"type"}, {R"("text")", R"("input_text")", R"("output_text")"});
    part.Ignore({"cache_control", "prompt_cache_breakpoint", "annotations"});
    const JsonValue part_text = part.Take(key);
    RETURN_IF_ERROR(part.Finish());
    if (!part_text.is(Type::kString)) return WrongType(part_text, part.PathOf(key), "a string");
    if (index++ > 0) text += '\n';
    part_text.AppendString(text);
  }
  return text;
}

// A message whose text is under a wrong name, such as "text" or "parts", would otherwise be taken
// as empty.
bool HasMisplacedText(const ChatMessage& message) {
  if (message.content || message.role == "assistant") return false;
  return std::ranges::any_of(message.other_fields, [](const auto& field) {
    const std::string_view name = field.first.as_string();
    return name != "name" && name != "tool_call_id" && name != "tools";
  });
}

// Builds a chat, and counts what each part will take before it makes that part.
class ChatBuilder {
 public:
  explicit ChatBuilder(int64_t body_bytes)
      : body_bytes_(body_bytes), values_(body_bytes, "messages") {}

  absl::Status AddMessages(JsonValue messages, const Fields& body, Chat& chat) {
    if (messages.is(Type::kNull)) return FieldError("messages", "is required");
    if (!messages.is(Type::kArray)) return WrongType(messages, "messages", "a list");
    const size_t count = messages.CountItems();
    if (const int64_t most = values_.budget_bytes() / kMessageBytes;
        std::cmp_greater(count, most)) {
      return absl::OutOfRangeError(
          fmt::format("messages: has {} messages, and the limit for a body of {} bytes is {}. Join "
                      "short messages",
                      count, body_bytes_, most));
    }
    RETURN_IF_ERROR(values_.Spend(count * kMessageBytes));
    chat.messages.reserve(count);
    for (const JsonValue item : messages) {
      Fields fields = body.Inner(item, fmt::format("messages[{}]", chat.messages.size()));
      ASSIGN_OR_RETURN(chat.messages.emplace_back(), ToMessage(fields));
      RETURN_IF_ERROR(ParseArguments(chat));
    }
    return absl::OkStatus();
  }

  absl::Status AddTemplateKwargs(JsonValue kwargs, Chat& chat) {
    constexpr std::string_view kField = "chat_template_kwargs";
    values_.set_field(kField);
    if (kwargs.is(Type::kNull)) return absl::OkStatus();
    if (!kwargs.is(Type::kObject)) return WrongType(kwargs, kField, "an object");
    ASSIGN_OR_RETURN(chat.template_kwargs, values_.ToDict(kwargs));
    return absl::OkStatus();
  }

 private:
  // Parses the arguments of the last message's tool calls. A model wrote them, so text that is not
  // a JSON object is no error: it stays text.
  absl::Status ParseArguments(Chat& chat) {
    const auto calls = ToolCallsOf(chat.messages.back());
    for (size_t call = 0; call < calls.size(); ++call) {
      const jinja::Value* arguments = FindFunctionField(calls[call], "arguments");
      if (arguments == nullptr || !arguments->is(jinja::Value::Kind::kString)) continue;
      const std::string_view text = arguments->as_string();
      const absl::StatusOr<JsonValue> json = JsonValue::Parse(text.empty() ? "{}" : text);
      if (!json.ok() || !json->is(Type::kObject)) continue;
      RETURN_IF_ERROR(values_.Spend(text.size() + 2 * kValueBytes));
      ASSIGN_OR_RETURN(jinja::Dict object, values_.ToDict(*json));
      chat.parsed_arguments.push_back({chat.messages.size() - 1, call, std::move(object)});
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ChatMessage> ToMessage(Fields& fields) {
    std::optional<std::string> role;
    fields.Read("role", role);
    if (!role) fields.Update(FieldError(fields.PathOf("role"), "is required"));
    fields.Refuse({"audio"}, {"null"});
    fields.Refuse({"images"}, {"[]"});
    JsonValue content = fields.Take("content");
    // An assistant that declined to answer has its words in `refusal`.
    if (content.is(Type::kNull)) content = fields.Take("refusal");
    auto others = fields.TakeRest();
    RETURN_IF_ERROR(fields.Finish());

    ChatMessage message{.role = *std::move(role)};
    if (!content.is(Type::kNull)) {
      ASSIGN_OR_RETURN(message.content, ToContent(content, fields));
    }
    RETURN_IF_ERROR(values_.Spend(others.size() * 2 * kValueBytes));
    message.other_fields.reserve(others.size());
    for (auto& [name, json] : others) {
      ASSIGN_OR_RETURN(jinja::Value value, values_.ToValue(json));
      message.other_fields.emplace_back(std::move(name), std::move(value));
    }
    if (HasMisplacedText(message)) return FieldError(fields.PathOf("content"), "is required");
    return message;
  }

  int64_t body_bytes_;
  TemplateValueReader values_;
};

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
  fields.Read("reasoning_effort", chat.reasoning_effort);
  if (std::ssize(chat.reasoning_effort) > kMaxLabelBytes) {
    fields.Update(InvalidField("reasoning_effort", "is longer than {} bytes", kMaxLabelBytes));
  }
}

}  // namespace

Chat ReadChat(JsonValue messages, Fields& fields, int64_t body_bytes) {
  Chat chat;
  ChatBuilder builder(body_bytes);
  fields.Update(builder.AddMessages(messages, fields, chat));
  fields.Update(builder.AddTemplateKwargs(fields.Take("chat_template_kwargs"), chat));
  fields.Read("add_generation_prompt", chat.add_generation_prompt);
  chat.continue_final_message = EndsWithPrefix(chat) && !chat.add_generation_prompt.value_or(false);
  fields.Read("continue_final_message", chat.continue_final_message);
  ReadReasoningEffort(fields, chat);
  fields.Refuse({"tools", "functions", "documents"}, {"[]"});
  return chat;
}

}  // namespace cistern
