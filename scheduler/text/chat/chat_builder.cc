#include "scheduler/text/chat/chat_builder.h"

#include <algorithm>
#include <utility>

#include "common/field_error.h"
#include "scheduler/text/chat/tool_calls.h"

namespace cistern {
namespace {

using jinja::Dict;
using jinja::Value;

constexpr int64_t kValueBytes = TemplateValueReader::kValueBytes;
constexpr int64_t kMessageBytes = TemplateValueReader::kMessageBytes;

}  // namespace

ChatBuilder::ChatBuilder(int64_t body_bytes, std::string_view field)
    : body_bytes_(body_bytes), field_(field), values_(body_bytes, field) {}

// For one more item. A list that has been outgrown stays counted, as both exist during the move.
template <typename Item>
absl::Status ChatBuilder::MakeRoom(std::vector<Item>& items, int64_t item_bytes) {
  if (items.size() < items.capacity()) return absl::OkStatus();
  const size_t capacity = std::max<size_t>(1, 2 * items.size());
  RETURN_IF_ERROR(
      values_.Spend(items.size() * sizeof(Item) + (capacity - items.size()) * item_bytes));
  items.reserve(capacity);
  return absl::OkStatus();
}

absl::Status ChatBuilder::ReserveMessages(size_t count) {
  if (const int64_t most = values_.budget_bytes() / kMessageBytes; std::cmp_greater(count, most)) {
    return absl::OutOfRangeError(fmt::format(
        "{}: has {} messages, and the limit for a body of {} bytes is {}. Join short messages",
        field_, count, body_bytes_, most));
  }
  RETURN_IF_ERROR(values_.Spend(count * kMessageBytes));
  chat_.messages.reserve(count);
  return absl::OkStatus();
}

absl::Status ChatBuilder::AddMessage(std::string role, std::optional<std::string> content) {
  RETURN_IF_ERROR(CloseMessage());
  RETURN_IF_ERROR(MakeRoom(chat_.messages, kMessageBytes));
  chat_.messages.push_back({.role = std::move(role), .content = std::move(content)});
  return absl::OkStatus();
}

absl::Status ChatBuilder::AddToolResult(ToolResult result) {
  RETURN_IF_ERROR(AddMessage("tool", std::move(result.content)));
  if (!result.call_id.empty()) RETURN_IF_ERROR(AddField("tool_call_id", std::move(result.call_id)));
  return result.name.empty() ? absl::OkStatus() : AddField("name", std::move(result.name));
}

absl::Status ChatBuilder::AddText(std::string_view role, std::string text) {
  RETURN_IF_ERROR(OpenMessage(role));
  return Join(chat_.messages.back().content, std::move(text));
}

absl::Status ChatBuilder::AddAssistantText(std::string text) {
  return AddText("assistant", std::move(text));
}

absl::Status ChatBuilder::AddReasoning(std::string text) {
  RETURN_IF_ERROR(OpenMessage("assistant"));
  return Join(reasoning_, std::move(text));
}

absl::Status ChatBuilder::AddToolCall(PastCall call) {
  RETURN_IF_ERROR(OpenMessage("assistant"));
  RETURN_IF_ERROR(MakeRoom(calls_, kValueBytes));
  RETURN_IF_ERROR(values_.Spend(5 * 2 * kValueBytes));
  Dict fields;
  fields.reserve(3);
  if (!call.id.empty()) fields.emplace_back("id", std::move(call.id));
  fields.emplace_back("type", "function");
  fields.emplace_back(
      "function", Dict{{"name", std::move(call.name)}, {"arguments", std::move(call.arguments)}});
  calls_.emplace_back(std::move(fields));
  return absl::OkStatus();
}

absl::Status ChatBuilder::AddField(std::string_view name, JsonValue value) {
  ASSIGN_OR_RETURN(const Value converted, values_.ToValue(value));
  return AddValue(name, converted);
}

absl::Status ChatBuilder::AddField(std::string_view name, std::string text) {
  return AddValue(name, std::move(text));
}

absl::Status ChatBuilder::AddTool(Tool tool) {
  std::vector<Tool>& tools = chat_.tool_use.tools;
  if (std::ssize(tools) >= kMaxTools) {
    return InvalidField("tools", "has more than {} tools", kMaxTools);
  }
  values_.set_field("tools");
  RETURN_IF_ERROR(MakeRoom(tools, sizeof(Tool) + kValueBytes));
  if (!tool.parameters.empty()) {
    const absl::StatusOr<JsonValue> json = JsonValue::Parse(tool.parameters);
    if (IsJsonTooDeep(json.status())) {
      return InvalidField(tool.field, "is nested more than {} deep", kMaxJsonDepth);
    }
    if (!json.ok() || !json->is(JsonValue::Type::kObject)) {
      return FieldError(tool.field, "is not a JSON object");
    }
    RETURN_IF_ERROR(values_.Spend(tool.parameters.size() + kValueBytes));
    ASSIGN_OR_RETURN(tool.schema, values_.ToValue(*json));
  }
  tools.push_back(std::move(tool));
  values_.set_field(field_);
  return absl::OkStatus();
}

absl::Status ChatBuilder::SetTemplateKwargs(JsonValue kwargs, std::string_view field) {
  values_.set_field(field);
  absl::StatusOr<Dict> dict = values_.ToDict(kwargs);
  values_.set_field(field_);
  ASSIGN_OR_RETURN(chat_.template_kwargs, std::move(dict));
  return absl::OkStatus();
}

absl::StatusOr<Chat> ChatBuilder::Finish() && {
  RETURN_IF_ERROR(CloseMessage());
  return std::move(chat_);
}

absl::Status ChatBuilder::Join(std::optional<std::string>& joined, std::string text) {
  if (!joined || joined->empty()) {
    joined = std::move(text);
    return absl::OkStatus();
  }
  if (const size_t size = joined->size() + 1 + text.size(); size > joined->capacity()) {
    const size_t capacity = std::max(size, 2 * joined->capacity());
    RETURN_IF_ERROR(values_.Spend(capacity));
    joined->reserve(capacity);
  }
  joined->append("\n").append(text);
  return absl::OkStatus();
}

absl::Status ChatBuilder::AddValue(std::string_view name, const Value& value) {
  RETURN_IF_ERROR(values_.Spend(2 * kValueBytes));
  Set(chat_.messages.back().other_fields, name, value);
  return absl::OkStatus();
}

absl::Status ChatBuilder::OpenMessage(std::string_view role) {
  const bool is_open = !chat_.messages.empty() && chat_.messages.back().role == role;
  return is_open ? absl::OkStatus() : AddMessage(std::string(role), std::nullopt);
}

absl::Status ChatBuilder::CloseMessage() {
  if (chat_.messages.empty()) return absl::OkStatus();
  if (std::optional<std::string> reasoning = std::exchange(reasoning_, std::nullopt)) {
    RETURN_IF_ERROR(AddValue("reasoning_content", *std::move(reasoning)));
  }
  if (!calls_.empty()) RETURN_IF_ERROR(AddValue("tool_calls", std::exchange(calls_, {})));
  return ParseArguments();
}

// Parses the arguments of the last message's tool calls. A model wrote them, so text that is not a
// JSON object is no error: it stays text.
absl::Status ChatBuilder::ParseArguments() {
  const auto calls = ToolCallsOf(chat_.messages.back());
  for (size_t call = 0; call < calls.size(); ++call) {
    const Value* arguments = FindFunctionField(calls[call], "arguments");
    if (arguments == nullptr || !arguments->is(Value::Kind::kString)) continue;
    const std::string_view text = arguments->as_string();
    const absl::StatusOr<JsonValue> json = JsonValue::Parse(text.empty() ? "{}" : text);
    if (!json.ok() || !json->is(JsonValue::Type::kObject)) continue;
    RETURN_IF_ERROR(values_.Spend(text.size() + 2 * kValueBytes));
    ASSIGN_OR_RETURN(Dict object, values_.ToDict(*json));
    chat_.parsed_arguments.push_back({chat_.messages.size() - 1, call, std::move(object)});
  }
  return absl::OkStatus();
}

}  // namespace cistern
