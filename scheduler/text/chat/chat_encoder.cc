#include "scheduler/text/chat/chat_encoder.h"

#include <algorithm>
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

bool HasItems(const Value* value) {
  return value != nullptr && value->is(Value::Kind::kList) && !value->as_list().empty();
}

}  // namespace

ChatEncoder::Probed::Probed(const ChatTemplate& probed, const Tokenizer& tokenizer,
                            const ChatMarkers* plain)
    : chat_template(probed),
      call_form(FindCallForm(probed)),
      markers(ChatMarkers::Find(probed, tokenizer, call_form, plain)),
      checks_calls(!WritesCallsWithoutNames(probed, call_form)) {}

ChatEncoder::ChatEncoder(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                         bool is_override, ToolPrompt tool_prompt)
    : tokenizer_(tokenizer),
      plain_(chat_template, tokenizer),
      tools_(chat_template, tool_prompt, plain_.call_form),
      reasoning_(chat_template),
      system_(chat_template) {
  if (!tools_.prelude().empty()) {
    template_with_prelude_ = chat_template.WithPrelude(tools_.prelude());
    with_prelude_.emplace(*template_with_prelude_, tokenizer, &plain_.markers);
  }
  drops_calls_ = plain_.checks_calls && !HasTag(RenderCall(chat_template, plain_.call_form), 0);
  reads_only_reasoning_ =
      WritesField(chat_template, "reasoning") && !WritesField(chat_template, "reasoning_content");
  jinja::Template::Words words = chat_template.Words();
  knows_developer_ = words.literals.contains("developer") &&
                     HasTag(RenderRoles(chat_template, {"developer", "user"}), 0);
  variables_ = std::move(words.variables);
  // Any string in the template may be a role that it tests for.
  checks_messages_ = !is_override || !WritesNoText(chat_template, words.literals);
}

absl::StatusOr<std::vector<TokenId>> ChatEncoder::Encode(Chat chat, const Options& options) const {
  RETURN_IF_ERROR(reasoning_.Apply(chat, options.effort_is_optional));
  RETURN_IF_ERROR(CheckVariables(chat));
  const Probed& probed = TemplateFor(chat);
  const bool has_tools = !chat.tool_use.tools.empty();

  // This bounds the stand-in chat, and also the copies of calls that are made before it.
  const int64_t added_bytes = tools_.AddedBytes(chat);
  if (added_bytes + StandInBytes(chat) > ChatTemplate::WorkingBytes(options.max_bytes) / 2) {
    return ChatTemplate::TooManyMessages(chat, options.max_bytes);
  }
  if (!probed.call_form.arguments_as_text) UseParsedArguments(chat);
  for (ChatMessage& message : chat.messages) Adapt(message, probed.call_form);
  const size_t num_joined = system_.Join(chat.messages);
  tools_.Adapt(chat, options.max_bytes);

  RETURN_IF_ERROR(
      CheckNothingIsLost(chat, probed, has_tools, num_joined, options.max_bytes, added_bytes));
  const bool must_not_reason = chat.reasoning_effort == "none" && chat.opens_reply() &&
                               !options.effort_is_optional && !chat.effort_is_hint;
  ASSIGN_OR_RETURN(const ChatTemplate::Rendered prompt,
                   probed.chat_template.Render(std::move(chat), options.max_bytes,
                                               {.held_bytes = added_bytes,
                                                .null_content = probed.call_form.null_content,
                                                .markers = &probed.markers}));
  if (must_not_reason && jinja::WithoutTrailingSpace(prompt.text).ends_with("<think>")) {
    return Invalid(
        "reasoning_effort is 'none', but the model's chat template starts its reasoning all the "
        "same");
  }
  return tokenizer_.Encode(prompt.text, {.add_special_tokens = options.add_special_tokens,
                                         .literal = prompt.literal,
                                         .max_tokens = options.max_tokens,
                                         .markers = &probed.markers.all()});
}

// A chat that offers no tools needs the prelude only for calls that would otherwise be lost.
const ChatEncoder::Probed& ChatEncoder::TemplateFor(const Chat& chat) const {
  if (!with_prelude_) return plain_;
  const auto has_calls = [](const ChatMessage& message) { return !ToolCallsOf(message).empty(); };
  const bool needs_prelude = !chat.tool_use.tools.empty() ||
                             (drops_calls_ && std::ranges::any_of(chat.messages, has_calls));
  return needs_prelude ? *with_prelude_ : plain_;
}

void ChatEncoder::Adapt(ChatMessage& message, CallForm call_form) const {
  if (message.role == "developer" && !knows_developer_) message.role = "system";
  if (reads_only_reasoning_ && jinja::Find(message.other_fields, "reasoning") == nullptr) {
    for (auto& [name, value] : message.other_fields) {
      if (name.as_string() == "reasoning_content") name = "reasoning";
    }
  }

  // Templates test whether the field is there, and then expect a call in it.
  std::erase_if(message.other_fields, [](const auto& field) {
    return field.first.as_string() == "tool_calls" && field.second.is(Value::Kind::kList) &&
           field.second.as_list().empty();
  });

  if (message.content && !message.content->empty()) return;
  if (call_form.null_content && !ToolCallsOf(message).empty()) {
    message.content.reset();
  } else {
    message.content = "";
  }
}

// Refuses `tools` or `documents` that the template does not read, because they hold text that is
// meant for the model. Other variables are settings, which clients send to any model.
absl::Status ChatEncoder::CheckVariables(const Chat& chat) const {
  if (!chat.tool_use.tools.empty() && HasItems(jinja::Find(chat.template_kwargs, "tools"))) {
    return FieldError("tools", "cannot go with chat_template_kwargs.tools");
  }
  for (const char* name : {"tools", "documents"}) {
    if (!HasItems(jinja::Find(chat.template_kwargs, name))) continue;
    if (variables_.contains(name)) continue;
    return Invalid(
        "the model's chat template leaves out chat_template_kwargs.{}. Put them in a message, or "
        "start the server with another --chat-template",
        name);
  }
  return absl::OkStatus();
}

absl::Status ChatEncoder::CheckNothingIsLost(const Chat& chat, const Probed& probed, bool has_tools,
                                             size_t num_joined, int64_t max_bytes,
                                             int64_t held_bytes) const {
  if (!checks_messages_) return absl::OkStatus();
  const size_t tool_tag = NumTags(chat);
  Chat stand_in = StandInFor(chat);
  if (has_tools) tools_.UseOneTool(stand_in, TagOf(tool_tag));
  const auto rendered =
      probed.chat_template.Render(std::move(stand_in), max_bytes,
                                  {.held_bytes = held_bytes + StandInBytes(chat),
                                   .extra_bytes = TagBytes(chat) + kKiB,
                                   .null_content = probed.call_form.null_content});
  // A template may raise an error only because tags replace the text. If the chat itself is at
  // fault, rendering it will fail too.
  if (absl::IsInvalidArgument(rendered.status())) return absl::OkStatus();
  RETURN_IF_ERROR(rendered.status());
  if (has_tools && !HasTag(rendered->text, tool_tag)) {
    return FieldError("tools", "the model's chat template leaves them out of this chat");
  }
  return CheckNothingIsLeftOut(chat, rendered->text, probed.checks_calls, num_joined);
}

}  // namespace cistern
