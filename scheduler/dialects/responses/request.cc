#include "scheduler/dialects/responses/request.h"

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "common/field_error.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/constraint_fields.h"
#include "scheduler/dialects/responses/input.h"
#include "scheduler/dialects/responses/reply.h"
#include "scheduler/dialects/tool_fields.h"
#include "scheduler/dialects/typed_objects.h"

namespace cistern::responses {
namespace {

// A field of the request that a response repeats, and its JSON if the request leaves it unset.
struct Setting {
  std::string_view name;
  std::string_view json = "null";
};

constexpr auto kSettings = std::to_array<Setting>({
    {"instructions"},
    {"max_output_tokens"},
    {"metadata", "{}"},
    {"parallel_tool_calls", "true"},
    {"reasoning"},
    {"temperature"},
    {"text", R"({"format":{"type":"text"}})"},
    {"tool_choice", R"("auto")"},
    {"tools", "[]"},
    {"top_p"},
});

// For the Envelope. The copy can be as large as the body, so it comes out of the chat's budget.
absl::StatusOr<std::string> CopySettings(Fields body, ChatBuilder& builder) {
  auto settings = kSettings;
  size_t size = 0;
  for (auto& [name, json] : settings) {
    const JsonValue given = body.Take(name);
    if (!given.is(JsonValue::Type::kNull)) json = given.text();
    size += name.size() + json.size() + std::string_view(R"("":,)").size();
  }
  RETURN_IF_ERROR(builder.Spend(size));
  std::string copy;
  copy.reserve(size);
  for (const auto& [name, json] : settings) {
    copy.append("\"").append(name).append("\":").append(json).append(",");
  }
  return copy;
}

// These are refused even on a server that ignores unknown fields.
void RefuseStoredState(Fields& body) {
  body.AllowNeutral({"previous_response_id"}, {R"("")"});
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body.Take(name).is(JsonValue::Type::kNull)) continue;
    body.Update(FieldError(name,
                           "is not supported, as this server stores nothing. Send the whole "
                           "conversation in input"));
  }
  body.Refuse({"background"}, {"false"});
  body.Refuse({"truncation"}, {R"("disabled")"});
  body.Refuse({"context_management"}, {"[]"});
  body.Refuse({"moderation"}, {"null"});
}

// All that `include` can ask for but logprobs belongs to items that are never in a reply, or is
// the reasoning, which is sent in the clear.
void RefuseLogprobs(Fields& body) {
  std::vector<std::string> include;
  body.Read("include", include);
  for (const std::string& name : include) {
    if (name != "message.output_text.logprobs") continue;
    body.Update(InvalidField("include", "{} is not supported. Use /v1/chat/completions", name));
  }
  body.Refuse({"top_logprobs"}, {"0"});
}

void ReadReasoning(Fields& body, Chat& chat) {
  chat.effort_is_hint = true;  // Agents send one to any model.
  ReadObject(body, "reasoning", [&](Fields& reasoning) {
    ReadEffort(reasoning, "effort", chat);
    reasoning.Ignore({"summary", "generate_summary"});  // The reasoning is sent whole.
    reasoning.AllowNeutral({"context", "mode"}, {R"("auto")", R"("standard")"});
    return absl::OkStatus();
  });
}

void ReadOutputOptions(Fields& body, RequestDraft& draft) {
  body.Read("max_output_tokens", draft.sampling.max_tokens);
  ReadObject(body, "text", [&](Fields& text) {
    ReadResponseFormat(text, "format", draft.constraint);
    text.AllowNeutral({"verbosity"}, {R"("medium")"});
    return absl::OkStatus();
  });
  ReadObject(body, "stream_options", [](Fields& options) {
    options.Ignore({"include_obfuscation", "include_usage"});
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<ParsedRequest> ParseCreate(JsonValue body, std::string_view model_name,
                                          bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  ReadModel(fields, model_name);
  RefuseStoredState(fields);
  RefuseLogprobs(fields);

  ChatBuilder builder(std::ssize(body.text()), "input");
  ASSIGN_OR_RETURN(std::string settings, CopySettings(fields, builder));
  fields.Update(ReadInput(fields, builder));
  fields.Update(ReadTools(fields, builder, FunctionForm::kFlat));
  ASSIGN_OR_RETURN(Chat chat, FinishChat(std::move(builder), fields));
  ReadToolChoice(fields, chat.tool_use, FunctionForm::kFlat);
  ReadReasoning(fields, chat);

  RequestDraft draft;
  draft.prompts.emplace_back(std::move(chat));
  draft.field_names = {{"messages", "input"},
                       {"max_tokens", "max_output_tokens"},
                       {"reasoning_effort", "reasoning.effort"}};
  ReadOutputOptions(fields, draft);
  ReadListedReplyFields(fields, draft);
  // `max_tool_calls` limits only hosted tools.
  fields.Ignore({"client_metadata", "max_tool_calls"});
  ReadOtherServersFields(fields);
  RETURN_IF_ERROR(fields.Finish());
  return ParsedRequest{std::move(draft), MakeWriter(std::move(settings))};
}

}  // namespace cistern::responses
