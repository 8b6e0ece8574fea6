#include "scheduler/text/chat/chat_encoder.h"

#include <utility>

#include "common/field_error.h"
#include "scheduler/text/chat/tool_calls.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern {
namespace {

using jinja::Value;

// Replaces the JSON text of each call's arguments with the parsed object.
void UseParsedArguments(Chat& chat) {
  const std::vector<ParsedArguments>& all = chat.parsed_arguments;
  for (auto next = all.begin(); next != all.end();) {
    const size_t index = next->message;
    ChatMessage& message = chat.messages[index];
    const auto sent = ToolCallsOf(message);
    jinja::List calls(sent.begin(), sent.end());
    for (; next != all.end() && next->message == index; ++next) {
      calls[next->call] = WithFunctionField(calls[next->call], "arguments", next->object);
    }
    Replace(message.other_fields, "tool_calls", std::move(calls));
  }
}

// The client's own chat_template_kwargs come first, and so win.
void PassReasoningEffort(Chat& chat) {
  if (chat.reasoning_effort.empty()) return;
  const bool reasons = chat.reasoning_effort != "none";
  jinja::Dict& kwargs = chat.template_kwargs;
  kwargs.reserve(kwargs.size() + 3);
  kwargs.emplace_back("reasoning_effort", chat.reasoning_effort);
  kwargs.emplace_back("enable_thinking", reasons);
  if (!reasons) kwargs.emplace_back("thinking", false);  // DeepSeek's and Granite's name for it.
}

}  // namespace

ChatEncoder::ChatEncoder(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                         bool is_override)
    : template_(chat_template),
      tokenizer_(tokenizer),
      call_form_(FindCallForm(chat_template)),
      markers_(ChatMarkers::Find(chat_template, tokenizer, call_form_)),
      checks_calls_(!WritesCallsWithoutNames(chat_template, call_form_)) {
  jinja::Template::Words words = chat_template.Words();
  knows_developer_ = words.literals.contains("developer") &&
                     HasTag(RenderRoles(chat_template, {"developer", "user"}), 0);
  variables_ = std::move(words.variables);
  // Any string in the template may be a role that it tests for.
  checks_messages_ = !is_override || !WritesNoText(chat_template, words.literals);
}

bool ChatEncoder::TakesReasoningEffort(std::string_view effort) const {
  return effort.empty() || effort == "none" || variables_.contains("reasoning_effort");
}

absl::StatusOr<std::vector<TokenId>> ChatEncoder::Encode(Chat chat, const Options& options) const {
  if (!TakesReasoningEffort(chat.reasoning_effort)) {
    if (!options.effort_is_optional) {
      return FieldError("reasoning_effort",
                        R"(can only be "none", as the model's chat template has no such setting)");
    }
    chat.reasoning_effort.clear();
  }
  RETURN_IF_ERROR(CheckVariables(chat));
  // This bounds the stand-in chat, and also the copies that UseParsedArguments makes before it.
  const int64_t copy_bytes = StandInBytes(chat);
  if (copy_bytes > ChatTemplate::WorkingBytes(options.max_bytes) / 2) {
    return ChatTemplate::TooManyMessages(chat, options.max_bytes);
  }
  if (!call_form_.arguments_as_text) UseParsedArguments(chat);
  for (ChatMessage& message : chat.messages) Adapt(message);
  PassReasoningEffort(chat);

  RETURN_IF_ERROR(CheckMessages(chat, options.max_bytes, copy_bytes));
  const bool must_not_reason =
      chat.reasoning_effort == "none" && chat.opens_reply() && !options.effort_is_optional;
  ASSIGN_OR_RETURN(
      const ChatTemplate::Rendered prompt,
      template_.Render(std::move(chat), options.max_bytes,
                       {.null_content = call_form_.null_content, .markers = &markers_}));
  if (must_not_reason && jinja::WithoutTrailingSpace(prompt.text).ends_with("<think>")) {
    return Invalid(
        "reasoning_effort is 'none', but the model's chat template starts its reasoning all the "
        "same");
  }
  return tokenizer_.Encode(prompt.text, {.add_special_tokens = options.add_special_tokens,
                                         .literal = prompt.literal,
                                         .max_tokens = options.max_tokens,
                                         .markers = &markers_.all()});
}

void ChatEncoder::Adapt(ChatMessage& message) const {
  if (message.role == "developer" && !knows_developer_) message.role = "system";

  // Templates test whether the field is there, and then expect a call in it.
  std::erase_if(message.other_fields, [](const auto& field) {
    return field.first.as_string() == "tool_calls" && field.second.is(Value::Kind::kList) &&
           field.second.as_list().empty();
  });

  if (message.content && !message.content->empty()) return;
  if (call_form_.null_content && !ToolCallsOf(message).empty()) {
    message.content.reset();
  } else {
    message.content = "";
  }
}

// Refuses `tools` or `documents` that the template does not read, because they hold text that is
// meant for the model. Other variables are settings, which clients send to any model.
absl::Status ChatEncoder::CheckVariables(const Chat& chat) const {
  for (const char* name : {"tools", "documents"}) {
    const Value* given = jinja::Find(chat.template_kwargs, name);
    if (given == nullptr || !given->is(Value::Kind::kList) || given->as_list().empty()) continue;
    if (variables_.contains(name)) continue;
    return Invalid(
        "the model's chat template leaves out chat_template_kwargs.{}. Put them in a message, or "
        "start the server with another --chat-template",
        name);
  }
  return absl::OkStatus();
}

absl::Status ChatEncoder::CheckMessages(const Chat& chat, int64_t max_bytes,
                                        int64_t stand_in_bytes) const {
  if (!checks_messages_) return absl::OkStatus();
  const auto rendered = template_.Render(StandInFor(chat), max_bytes,
                                         {.held_bytes = stand_in_bytes,
                                          .extra_bytes = TagBytes(chat),
                                          .null_content = call_form_.null_content});
  // A template may raise an error only because tags replace the text. If the chat itself is at
  // fault, rendering it will fail too.
  if (absl::IsInvalidArgument(rendered.status())) return absl::OkStatus();
  RETURN_IF_ERROR(rendered.status());
  return CheckNothingIsLeftOut(chat, rendered->text, checks_calls_);
}

}  // namespace cistern
