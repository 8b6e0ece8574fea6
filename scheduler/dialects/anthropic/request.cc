#include "scheduler/dialects/anthropic/request.h"

#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/anthropic/messages.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/constraint_fields.h"
#include "scheduler/dialects/tool_fields.h"
#include "scheduler/dialects/typed_objects.h"
#include "scheduler/text/chat/tool_calls.h"

namespace cistern::anthropic {
namespace {

absl::Status ReadTool(Fields& fields, ChatBuilder& builder) {
  std::string type = "custom";
  fields.Read("type", type);
  if (type != "custom") return UnsupportedType(fields, type, "tools with an input_schema");
  // Arguments are always streamed as they are made.
  fields.Ignore({"cache_control", "eager_input_streaming"});
  fields.AllowNeutral({"input_examples"}, {"[]"});
  ASSIGN_OR_RETURN(Tool tool, ToTool(fields, "input_schema"));
  if (tool.parameters.empty()) return FieldError(tool.field, "is required");
  return builder.AddTool(std::move(tool));
}

absl::Status ReadChoice(Fields& choice, ToolUse& tool_use) {
  const std::string type = TakeRequiredString(choice, "type");
  if (type == "any") {
    tool_use.choice = ToolChoice::kRequired;
  } else if (type == "none") {
    tool_use.choice = ToolChoice::kNone;
  } else if (type == "tool") {
    tool_use.choice = ToolChoice::kNamed;
    tool_use.chosen_name = TakeRequiredString(choice, "name");
  } else if (type != "auto") {
    return UnsupportedType(choice, type, "auto, any, tool and none");
  }
  bool only_one = false;
  choice.Read("disable_parallel_tool_use", only_one);
  tool_use.parallel = !only_one;
  return absl::OkStatus();
}

absl::StatusOr<Chat> ReadConversation(Fields& body, int64_t body_bytes) {
  ChatBuilder builder(body_bytes);
  body.Update(ReadMessages(body, builder));
  body.Update(ReadObjects(body, "tools", body.Take("tools"),
                          [&](Fields& tool) { return ReadTool(tool, builder); }));
  std::optional<bool> continues;
  body.Read("continue_final_message", continues);
  ASSIGN_OR_RETURN(Chat chat, FinishChat(std::move(builder), body));
  // A prefill ends with the message's text, so any calls after that would be lost.
  const bool has_prefill = !chat.messages.empty() && chat.messages.back().role == "assistant" &&
                           ToolCallsOf(chat.messages.back()).empty();
  chat.continue_final_message =
      continues.value_or(has_prefill && !chat.add_generation_prompt.value_or(false));
  ReadObject(body, "tool_choice",
             [&](Fields& choice) { return ReadChoice(choice, chat.tool_use); });
  return chat;
}

void ReadOutputConfig(Fields& body, RequestDraft& draft, Chat& chat) {
  chat.effort_is_hint = true;  // Agents send one to any model.
  ReadObject(body, "output_config", [&](Fields& config) {
    ReadEffort(config, "effort", chat);
    ReadResponseFormat(config, "format", draft.constraint);
    return absl::OkStatus();
  });
  ReadResponseFormat(body, "output_format", draft.constraint);  // Its name while in beta.
}

absl::Status ReadThinking(Fields& thinking, RequestDraft& draft, Chat& chat,
                          ReplyOptions& options) {
  const std::string type = TakeRequiredString(thinking, "type");
  if (type == "disabled") {
    chat.reasoning_effort = "none";
    return absl::OkStatus();
  }
  if (type != "enabled" && type != "adaptive") {
    return UnsupportedType(thinking, type, "enabled, adaptive and disabled");
  }
  chat.asks_to_reason = true;
  thinking.Read("budget_tokens", draft.thinking_token_budget);
  options.omits_thinking = thinking.AllowNeutral({"display"}, {R"("omitted")"});
  thinking.Refuse({"display"}, {R"("summarized")"});  // It is sent whole.
  return absl::OkStatus();
}

// Takes the one edit that Claude Code asks for, which changes nothing.
absl::Status ReadContextManagement(Fields& management) {
  return ReadObjects(management, "edits", management.Take("edits"), [](Fields& edit) {
    edit.Refuse({"type"}, {R"("clear_thinking_20251015")"});
    if (edit.AllowNeutral({"keep"}, {R"("all")", R"({"type":"all"})"})) return absl::OkStatus();
    return FieldError(edit.PathOf("keep"), R"(must be "all": the server edits no conversation)");
  });
}

absl::StatusOr<RequestDraft> ToDraft(JsonValue body, std::string_view model_name,
                                     bool ignore_unknown, ReplyOptions& options) {
  Fields fields(body, "", ignore_unknown);
  ReadModel(fields, model_name);
  ASSIGN_OR_RETURN(Chat chat, ReadConversation(fields, std::ssize(body.text())));

  RequestDraft draft;
  draft.field_names = {{"stop", "stop_sequences"},
                       {"thinking_token_budget", "thinking.budget_tokens"},
                       {"reasoning_effort", "thinking"}};
  draft.sampling.clamp_max_tokens = true;
  fields.Read("max_tokens", draft.sampling.max_tokens);
  fields.Read("stop_sequences", draft.sampling.stop);
  ReadListedReplyFields(fields, draft);
  ReadOutputConfig(fields, draft, chat);
  ReadObject(fields, "thinking",
             [&](Fields& thinking) { return ReadThinking(thinking, draft, chat, options); });
  draft.prompts.emplace_back(std::move(chat));

  ReadObject(fields, "context_management", ReadContextManagement);
  fields.Refuse({"container", "mcp_servers"}, {"[]"});
  fields.Ignore({"speed", "inference_geo"});
  ReadOtherServersFields(fields);
  RETURN_IF_ERROR(fields.Finish());
  return draft;
}

}  // namespace

absl::StatusOr<ParsedRequest> ParseMessages(JsonValue body, std::string_view model_name,
                                            bool ignore_unknown) {
  ReplyOptions options;
  ASSIGN_OR_RETURN(RequestDraft draft, ToDraft(body, model_name, ignore_unknown, options));
  if (!draft.sampling.max_tokens) return FieldError("max_tokens", "is required");
  options.max_tokens = *draft.sampling.max_tokens;
  return ParsedRequest{std::move(draft), MakeWriter(options)};
}

absl::StatusOr<TokenizeRequest> ParseCountTokens(JsonValue body, std::string_view model_name,
                                                 bool ignore_unknown) {
  ReplyOptions unused;
  ASSIGN_OR_RETURN(RequestDraft draft, ToDraft(body, model_name, ignore_unknown, unused));
  return TokenizeRequest{std::move(draft.prompts.front()), draft.add_special_tokens};
}

}  // namespace cistern::anthropic
