#include "scheduler/dialects/chat_fields.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/engine/request/validator.h"
#include "scheduler/text/chat/tool_calls.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

// With the allocator's overhead: a template value and the object that it points to, and a message
// and its two strings.
constexpr int64_t kValueBytes = 192;
constexpr int64_t kMessageBytes = sizeof(ChatMessage) + 64;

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

// A message whose text is under a wrong name, such as "text" or "parts", would pass for empty.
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
      : body_bytes_(body_bytes), bytes_left_(ChatStructureBytes(body_bytes)) {}

  absl::Status AddMessages(JsonValue messages, const Fields& body, Chat& chat) {
    field_ = "messages";
    if (messages.is(Type::kNull)) return FieldError(field_, "is required");
    if (!messages.is(Type::kArray)) return WrongType(messages, field_, "a list");
    const size_t count = messages.CountItems();
    if (const int64_t most = bytes_left_ / kMessageBytes; std::cmp_greater(count, most)) {
      return absl::OutOfRangeError(
          fmt::format("messages: has {} messages, and the limit for a body of {} bytes is {}. Join "
                      "short messages",
                      count, body_bytes_, most));
    }
    RETURN_IF_ERROR(Spend(count * kMessageBytes));
    chat.messages.reserve(count);
    for (const JsonValue item : messages) {
      Fields fields = body.Inner(item, fmt::format("messages[{}]", chat.messages.size()));
      ASSIGN_OR_RETURN(chat.messages.emplace_back(), ToMessage(fields));
      RETURN_IF_ERROR(ParseArguments(chat));
    }
    return absl::OkStatus();
  }

  absl::Status AddTemplateKwargs(JsonValue kwargs, Chat& chat) {
    field_ = "chat_template_kwargs";
    if (kwargs.is(Type::kNull)) return absl::OkStatus();
    if (!kwargs.is(Type::kObject)) return WrongType(kwargs, field_, "an object");
    ASSIGN_OR_RETURN(chat.template_kwargs, ToDict(kwargs));
    return absl::OkStatus();
  }

 private:
  absl::Status Spend(size_t bytes) {
    bytes_left_ -= static_cast<int64_t>(bytes);
    if (bytes_left_ >= 0) return absl::OkStatus();
    return absl::OutOfRangeError(fmt::format(
        "{}: has too many values. In a body of {} bytes they may take {} bytes, at {} for a "
        "message, {} for an item of a list and {} for a field",
        field_, body_bytes_, ChatStructureBytes(body_bytes_), kMessageBytes, kValueBytes,
        2 * kValueBytes));
  }

  // For the last message's tool calls. Text that is no JSON object stays text: a model wrote it.
  absl::Status ParseArguments(Chat& chat) {
    const auto calls = ToolCallsOf(chat.messages.back());
    for (size_t call = 0; call < calls.size(); ++call) {
      const jinja::Value* arguments = FindFunctionField(calls[call], "arguments");
      if (arguments == nullptr || !arguments->is(jinja::Value::Kind::kString)) continue;
      const std::string_view text = arguments->as_string();
      const absl::StatusOr<JsonValue> json = JsonValue::Parse(text.empty() ? "{}" : text);
      if (!json.ok() || !json->is(Type::kObject)) continue;
      RETURN_IF_ERROR(Spend(text.size() + 2 * kValueBytes));
      ASSIGN_OR_RETURN(jinja::Dict object, ToDict(*json));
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
    if (content.is(Type::kNull))
      content = fields.Take("refusal");  // What an assistant said instead.
    auto others = fields.TakeRest();
    RETURN_IF_ERROR(fields.Finish());

    ChatMessage message{.role = *std::move(role)};
    if (!content.is(Type::kNull)) {
      ASSIGN_OR_RETURN(message.content, ToContent(content, fields));
    }
    RETURN_IF_ERROR(Spend(others.size() * 2 * kValueBytes));
    message.other_fields.reserve(others.size());
    for (auto& [name, json] : others) {
      ASSIGN_OR_RETURN(jinja::Value value, ToValue(json));
      message.other_fields.emplace_back(std::move(name), std::move(value));
    }
    if (HasMisplacedText(message)) return FieldError(fields.PathOf("content"), "is required");
    return message;
  }

  absl::StatusOr<jinja::Value> ToValue(JsonValue json) {
    switch (json.type()) {
      case Type::kNull:
        break;
      case Type::kBool:
        return jinja::Value(json.AsBool());
      case Type::kNumber:
        return json.AsInt() ? jinja::Value(*json.AsInt()) : jinja::Value(json.AsDouble());
      case Type::kString:
        return jinja::Value(json.AsString());
      case Type::kArray: {
        ASSIGN_OR_RETURN(jinja::List list, ToList(json));
        return jinja::Value(std::move(list));
      }
      case Type::kObject: {
        ASSIGN_OR_RETURN(jinja::Dict dict, ToDict(json));
        return jinja::Value(std::move(dict));
      }
    }
    return jinja::Value();
  }

  absl::StatusOr<jinja::List> ToList(JsonValue json) {
    const size_t count = json.CountItems();
    RETURN_IF_ERROR(Spend(count * kValueBytes));
    jinja::List list;
    list.reserve(count);
    for (const JsonValue item : json) {
      ASSIGN_OR_RETURN(list.emplace_back(), ToValue(item));
    }
    return list;
  }

  absl::StatusOr<jinja::Dict> ToDict(JsonValue json) {
    const size_t count = json.CountItems();
    RETURN_IF_ERROR(Spend(count * 2 * kValueBytes));
    jinja::Dict dict;
    dict.reserve(count);
    absl::flat_hash_map<std::string_view, size_t> places;
    places.reserve(count);
    for (JsonValue::Iterator item = json.begin(); item != JsonValue::end(); ++item) {
      dict.emplace_back(item.key().AsString(), jinja::Value());
      const auto [place, is_new] = places.try_emplace(dict.back().first.as_string(), places.size());
      if (!is_new) dict.pop_back();
      ASSIGN_OR_RETURN(dict[place->second].second, ToValue(*item));
    }
    return dict;
  }

  int64_t body_bytes_;
  int64_t bytes_left_;
  std::string_view field_;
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
  std::optional<bool> add_generation_prompt;
  fields.Read("add_generation_prompt", add_generation_prompt);
  chat.continue_final_message = EndsWithPrefix(chat) && !add_generation_prompt.value_or(false);
  fields.Read("continue_final_message", chat.continue_final_message);
  chat.add_generation_prompt = add_generation_prompt.value_or(!chat.continue_final_message);
  ReadReasoningEffort(fields, chat);
  fields.Refuse({"tools", "functions", "documents"}, {"[]"});
  return chat;
}

}  // namespace cistern
