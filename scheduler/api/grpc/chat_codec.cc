#include "scheduler/api/grpc/chat_codec.h"

#include <iterator>
#include <string>
#include <string_view>
#include <utility>

#include "cistern/v1/inference.pb.h"
#include "common/field_error.h"
#include "common/utf8.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/dialects/fields.h"
#include "scheduler/engine/request/validator.h"
#include "scheduler/text/chat/chat_builder.h"

namespace cistern::grpc_api {
namespace {

// The result is a view of `text`.
absl::StatusOr<JsonValue> ParseObject(std::string_view text, std::string_view field) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  // One level more than a value may have, for the object that holds the values.
  absl::StatusOr<JsonValue> json = JsonValue::Parse(text, jinja::kMaxValueDepth + 1);
  if (IsJsonTooDeep(json.status())) {
    return InvalidField(field, "is nested more than {} deep", jinja::kMaxValueDepth);
  }
  if (!json.ok() || !json->is(JsonValue::Type::kObject)) {
    return FieldError(field, "is not a JSON object");
  }
  return json;
}

absl::Status SetTemplateKwargs(std::string_view text, ChatBuilder& builder) {
  constexpr std::string_view kField = "chat.chat_template_kwargs";
  if (text.empty()) return absl::OkStatus();
  if (std::ssize(text) > kMaxTemplateKwargsBytes) {
    return InvalidField(kField, "is longer than {} bytes", kMaxTemplateKwargsBytes);
  }
  ASSIGN_OR_RETURN(const JsonValue kwargs, ParseObject(text, kField));
  return builder.SetTemplateKwargs(kwargs, kField);
}

absl::Status AddOtherFields(std::string_view text, const std::string& field, ChatBuilder& builder) {
  ASSIGN_OR_RETURN(const JsonValue object, ParseObject(text, field));
  RETURN_IF_ERROR(builder.Spend(text.size()));  // Its strings are copied.
  Fields fields(object, field);
  for (auto& [name, value] : fields.TakeRest()) {
    if (name == "role" || name == "content") {
      return InvalidField(field, "cannot have \"{}\", which has a field of its own", name);
    }
    RETURN_IF_ERROR(builder.AddField(std::move(name), value));
  }
  return fields.Finish();
}

absl::Status AddMessage(v1::ChatMessage& turn, int index, ChatBuilder& builder) {
  const auto path = [index](std::string_view name) {
    return fmt::format("chat.messages[{}].{}", index, name);
  };
  if (turn.role() != "assistant" && (!turn.tool_calls().empty() || !turn.reasoning().empty())) {
    return FieldError(path(turn.reasoning().empty() ? "tool_calls" : "reasoning"),
                      "is only for the role \"assistant\"");
  }
  RETURN_IF_ERROR(
      builder.AddMessage(std::move(*turn.mutable_role()), std::move(*turn.mutable_content())));
  if (!turn.reasoning().empty()) {
    RETURN_IF_ERROR(builder.AddReasoning(std::move(*turn.mutable_reasoning())));
  }
  for (int number = 0; v1::ToolCall& call : *turn.mutable_tool_calls()) {
    if (call.name().empty()) {
      return FieldError(path(fmt::format("tool_calls[{}].name", number)), "is required");
    }
    RETURN_IF_ERROR(builder.AddToolCall({.id = std::move(*call.mutable_id()),
                                         .name = std::move(*call.mutable_name()),
                                         .arguments = std::move(*call.mutable_arguments())}));
    ++number;
  }
  if (!turn.tool_call_id().empty()) {
    RETURN_IF_ERROR(builder.AddField("tool_call_id", std::move(*turn.mutable_tool_call_id())));
  }
  if (!turn.name().empty()) {
    RETURN_IF_ERROR(builder.AddField("name", std::move(*turn.mutable_name())));
  }
  if (turn.other_fields().empty()) return absl::OkStatus();
  return AddOtherFields(turn.other_fields(), path("other_fields"), builder);
}

absl::Status AddTool(v1::Tool& tool, int index, ChatBuilder& builder) {
  if (tool.name().empty()) {
    return FieldError(fmt::format("chat.tools[{}].name", index), "is required");
  }
  return builder.AddTool({.name = std::move(*tool.mutable_name()),
                          .description = std::move(*tool.mutable_description()),
                          .parameters = std::move(*tool.mutable_parameters()),
                          .strict = tool.strict(),
                          .field = fmt::format("chat.tools[{}].parameters", index)});
}

absl::StatusOr<ToolChoice> ToToolChoice(const v1::ToolChoice& message) {
  if (message.has_name()) return ToolChoice::kNamed;
  switch (message.mode()) {
    case v1::TOOL_MODE_UNSPECIFIED:
    case v1::TOOL_MODE_AUTO:
      return ToolChoice::kAuto;
    case v1::TOOL_MODE_NONE:
      return ToolChoice::kNone;
    case v1::TOOL_MODE_REQUIRED:
      return ToolChoice::kRequired;
    default:
      return InvalidField("chat.tool_choice.mode", "cannot be {}", int{message.mode()});
  }
}

absl::Status SetToolChoice(v1::ToolChoice& message, ToolUse& tool_use) {
  ASSIGN_OR_RETURN(tool_use.choice, ToToolChoice(message));
  if (message.has_name()) tool_use.chosen_name = std::move(*message.mutable_name());
  auto& names = *message.mutable_allowed_names();
  if (names.size() > kMaxTools) {
    return InvalidField("chat.tool_choice.allowed_names", "has more than {} names", kMaxTools);
  }
  tool_use.allowed_names.assign(std::move_iterator(names.begin()), std::move_iterator(names.end()));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Chat> ToChat(v1::Chat& message, int64_t body_bytes, int64_t overhead_bytes) {
  ChatBuilder builder(body_bytes);
  RETURN_IF_ERROR(builder.Spend(overhead_bytes));
  RETURN_IF_ERROR(builder.ReserveMessages(message.messages_size()));
  for (int index = 0; v1::ChatMessage& turn : *message.mutable_messages()) {
    RETURN_IF_ERROR(AddMessage(turn, index++, builder));
  }
  for (int index = 0; v1::Tool& tool : *message.mutable_tools()) {
    RETURN_IF_ERROR(AddTool(tool, index++, builder));
  }
  RETURN_IF_ERROR(SetTemplateKwargs(message.chat_template_kwargs(), builder));
  ASSIGN_OR_RETURN(Chat chat, std::move(builder).Finish());

  if (message.has_tool_choice()) {
    RETURN_IF_ERROR(SetToolChoice(*message.mutable_tool_choice(), chat.tool_use));
  }
  if (message.has_parallel_tool_calls()) chat.tool_use.parallel = message.parallel_tool_calls();
  if (message.has_add_generation_prompt()) {
    chat.add_generation_prompt = message.add_generation_prompt();
  }
  chat.continue_final_message = message.continue_final_message();
  if (std::ssize(message.reasoning_effort()) > kMaxLabelBytes) {
    return InvalidField("chat.reasoning_effort", "is longer than {} bytes", kMaxLabelBytes);
  }
  chat.reasoning_effort = message.reasoning_effort();
  return chat;
}

}  // namespace cistern::grpc_api
