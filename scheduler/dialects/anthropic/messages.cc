#include "scheduler/dialects/anthropic/messages.h"

#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/typed_objects.h"

namespace cistern::anthropic {
namespace {

using Type = JsonValue::Type;

// Claude Code sends this as a block of the system prompt. It is meant for Anthropic's accounting,
// and changes from request to request, so in the prompt it would defeat the prefix cache.
bool IsBillingHeader(std::string_view text) {
  return text.starts_with("x-anthropic-billing-header:") && text.find('\n') == std::string::npos;
}

absl::Status ReadText(Fields& block, const std::string& role, ChatBuilder& builder) {
  block.Ignore({"citations", "parsed_output"});  // Anthropic's client adds the second to a reply.
  std::string text = TakeRequiredString(block, "text");
  if (role == "system" && IsBillingHeader(text)) return absl::OkStatus();
  return builder.AddText(role, std::move(text));
}

absl::Status ReadThinking(Fields& block, ChatBuilder& builder) {
  block.Ignore({"signature"});
  return builder.AddReasoning(TakeRequiredString(block, "thinking"));
}

absl::Status ReadToolUse(Fields& block, ChatBuilder& builder) {
  PastCall call{.id = TakeRequiredString(block, "id"), .name = TakeRequiredString(block, "name")};
  block.AllowNeutral({"caller"}, {R"({"type":"direct"})"});
  const JsonValue input = block.Take("input");
  if (!input.is(Type::kObject)) return WrongType(input, block.PathOf("input"), "an object");
  call.arguments = input.text();
  return builder.AddToolCall(std::move(call));
}

absl::Status ReadToolResult(Fields& block, ChatBuilder& builder) {
  ToolResult result{.call_id = TakeRequiredString(block, "tool_use_id")};
  if (const JsonValue content = block.Take("content"); !content.is(Type::kNull)) {
    ASSIGN_OR_RETURN(result.content, ToText(content, block, "content"));
  }
  block.AllowNeutral({"status"}, {R"("completed")"});
  bool is_error = false;
  block.Read("is_error", is_error);
  // Chat templates have no such flag, so the model is told in words.
  if (is_error) {
    RETURN_IF_ERROR(builder.Spend(result.content.size()));
    result.content = "Error: " + result.content;
  }
  return builder.AddToolResult(std::move(result));
}

absl::Status ReadBlock(Fields& block, const std::string& role, ChatBuilder& builder) {
  const std::string type = TakeRequiredString(block, "type");
  block.Ignore({"cache_control"});  // Every prefix is cached.
  if (type == "text") return ReadText(block, role, builder);
  if (role == "user") {
    if (type == "tool_result") return ReadToolResult(block, builder);
    return UnsupportedType(block, type, "text and tool_result");
  }
  if (role == "assistant") {
    if (type == "thinking") return ReadThinking(block, builder);
    if (type == "tool_use") return ReadToolUse(block, builder);
    return UnsupportedType(block, type, "text, thinking and tool_use");
  }
  return UnsupportedType(block, type, "text");
}

// `content` is `parent`'s field `name`.
absl::Status ReadContent(const Fields& parent, std::string_view name, JsonValue content,
                         const std::string& role, ChatBuilder& builder) {
  if (content.is(Type::kString)) return builder.AddText(role, content.AsString());
  if (!content.is(Type::kArray)) {
    return WrongType(content, parent.PathOf(name), "a string or a list of blocks");
  }
  if (content.begin() == JsonValue::end()) return builder.AddText(role, "");
  return ReadObjects(parent, name, content,
                     [&](Fields& block) { return ReadBlock(block, role, builder); });
}

absl::Status ReadMessage(Fields& message, ChatBuilder& builder) {
  const std::string role = TakeRequiredString(message, "role");
  if (role != "user" && role != "assistant" && role != "system") {
    return FieldError(message.PathOf("role"), "must be user, assistant or system");
  }
  return ReadContent(message, "content", message.Take("content"), role, builder);
}

}  // namespace

absl::Status ReadMessages(Fields& body, ChatBuilder& builder) {
  body.AllowNeutral({"system"}, {R"("")", "[]"});
  if (const JsonValue system = body.Take("system"); !system.is(Type::kNull)) {
    RETURN_IF_ERROR(ReadContent(body, "system", system, "system", builder));
  }
  const JsonValue messages = body.Take("messages");
  if (messages.is(Type::kNull)) return FieldError("messages", "is required");
  return ReadObjects(body, "messages", messages,
                     [&](Fields& message) { return ReadMessage(message, builder); });
}

}  // namespace cistern::anthropic
