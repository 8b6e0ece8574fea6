#include "scheduler/text/chat/chat_probe.h"

#include <algorithm>
#include <charconv>
#include <utility>
#include <vector>

#include "scheduler/text/chat/tool_calls.h"
#include "scheduler/text/jinja/error.h"

namespace cistern {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

constexpr std::string_view kTagPrefix = "730591";
constexpr size_t kTagDigits = 8;

// Tags are numbered through the chat: a message's text, its `function_call`, then its `tool_calls`.
size_t NumTags(const ChatMessage& message) { return 2 + ToolCallsOf(message).size(); }

bool HasText(const ChatMessage& message) { return message.content && !message.content->empty(); }

bool HasName(const Value* call) {
  return call != nullptr && FindFunctionField(*call, "name") != nullptr;
}

// The one call of OpenAI's older API, or null.
const Value* FunctionCallOf(const ChatMessage& message) {
  return jinja::Find(message.other_fields, "function_call");
}

Value Tagged(const Value& call, size_t number) {
  return HasName(&call) ? WithFunctionField(call, "name", TagOf(number)) : call;
}

ChatMessage StandInFor(const ChatMessage& message, size_t first_tag) {
  ChatMessage copy{.role = message.role, .other_fields = message.other_fields};
  if (message.content) copy.content = HasText(message) ? TagOf(first_tag) : "";
  if (const Value* call = FunctionCallOf(message)) {
    Replace(copy.other_fields, "function_call", Tagged(*call, first_tag + 1));
  }
  if (const auto calls = ToolCallsOf(message); !calls.empty()) {
    List tagged;
    tagged.reserve(calls.size());
    for (const Value& call : calls) tagged.push_back(Tagged(call, first_tag + 2 + tagged.size()));
    Replace(copy.other_fields, "tool_calls", std::move(tagged));
  }
  return copy;
}

std::vector<bool> FindTags(std::string_view prompt, size_t num_tags) {
  std::vector<bool> found(num_tags);
  for (size_t at = prompt.find(kTagPrefix); at != std::string_view::npos;
       at = prompt.find(kTagPrefix, at + 1)) {
    const std::string_view digits = prompt.substr(at + kTagPrefix.size(), kTagDigits);
    size_t number = num_tags;
    const char* end = std::from_chars(digits.begin(), digits.end(), number).ptr;
    if (std::cmp_equal(end - digits.begin(), kTagDigits) && number < num_tags) found[number] = true;
  }
  return found;
}

absl::Status MessageIsLeftOut(size_t index, std::string_view role) {
  const bool is_system = role == "system";
  return Invalid(
      "the model's chat template leaves out messages[{}], whose role is {}. Put its text in {}, or "
      "start the server with another --chat-template",
      index, is_system ? "'system' or 'developer'" : fmt::format("'{}'", jinja::Excerpt(role)),
      is_system && index > 0 ? "the first system message or a user's" : "a user's message");
}

absl::Status CallIsLeftOut(size_t index, std::string_view field) {
  return Invalid(
      "the model's chat template leaves out messages[{}].{}. Put the call in the message's text, "
      "or start the server with another --chat-template",
      index, field);
}

}  // namespace

std::string TagOf(size_t number) { return fmt::format("{}{:0{}}", kTagPrefix, number, kTagDigits); }

size_t NumTags(const Chat& chat) {
  size_t count = 0;
  for (const ChatMessage& message : chat.messages) count += NumTags(message);
  return count;
}

Chat StandInFor(const Chat& chat) {
  Chat copy{.template_kwargs = chat.template_kwargs, .add_generation_prompt = chat.opens_reply()};
  copy.messages.reserve(chat.messages.size());
  size_t first_tag = 0;
  for (const ChatMessage& message : chat.messages) {
    copy.messages.push_back(StandInFor(message, first_tag));
    first_tag += NumTags(message);
  }
  return copy;
}

int64_t StandInBytes(const Chat& chat) {
  constexpr size_t kValueBytes = 160;  // A tag or a list, with its slot in a list.
  size_t bytes = chat.template_kwargs.size() * sizeof(Dict::value_type);
  for (const ChatMessage& message : chat.messages) {
    bytes += sizeof(ChatMessage) + message.role.size() + 32 +
             message.other_fields.size() * sizeof(Dict::value_type);
    for (const Value& call : ToolCallsOf(message)) bytes += CallCopyBytes(call) + 2 * kValueBytes;
    if (const Value* call = FunctionCallOf(message)) bytes += CallCopyBytes(*call) + kValueBytes;
  }
  return static_cast<int64_t>(bytes);
}

int64_t TagBytes(const Chat& chat) {
  return static_cast<int64_t>(NumTags(chat) * (kTagPrefix.size() + kTagDigits));
}

absl::Status CheckNothingIsLeftOut(const Chat& chat, std::string_view stand_in_prompt,
                                   bool check_calls, size_t num_joined) {
  const std::vector<bool> shown = FindTags(stand_in_prompt, NumTags(chat));

  size_t first_tag = 0;
  for (size_t place = 0; place < chat.messages.size(); ++place) {
    const ChatMessage& message = chat.messages[place];
    const size_t index = place == 0 ? 0 : place + num_joined;
    bool has_calls = HasName(FunctionCallOf(message));
    if (check_calls && has_calls && !shown[first_tag + 1])
      return CallIsLeftOut(index, "function_call");
    const auto calls = ToolCallsOf(message);
    for (size_t call = 0; call < calls.size(); ++call) {
      if (!HasName(&calls[call])) continue;
      has_calls = true;
      if (!check_calls || shown[first_tag + 2 + call]) continue;
      return CallIsLeftOut(index, fmt::format("tool_calls[{}]", call));
    }
    if (HasText(message) && !has_calls && !shown[first_tag]) {
      return MessageIsLeftOut(index, message.role);
    }
    first_tag += NumTags(message);
  }
  return absl::OkStatus();
}

std::string RenderRoles(const ChatTemplate& chat_template,
                        std::initializer_list<std::string_view> roles) {
  Chat chat;
  for (const std::string_view role : roles) {
    chat.messages.push_back({std::string(role), TagOf(chat.messages.size())});
  }
  auto rendered = chat_template.Render(std::move(chat), kMiB);
  return rendered.ok() ? std::move(rendered->text) : "";
}

bool WritesNoText(const ChatTemplate& chat_template, const std::set<std::string>& other_roles) {
  const std::string prompt = RenderRoles(chat_template, {"user"});
  if (prompt.empty() || HasTag(prompt, 0)) return false;
  return std::ranges::none_of(other_roles, [&](const std::string& role) {
    return HasTag(RenderRoles(chat_template, {role}), 0);
  });
}

bool WritesField(const ChatTemplate& chat_template, const char* name) {
  const auto rendered = chat_template.Render(
      {.messages = {{"user", "Hello."}, {"assistant", "Hello.", {{name, TagOf(0)}}}}}, kMiB);
  return rendered.ok() && HasTag(rendered->text, 0);
}

bool HasTag(std::string_view prompt, size_t number) {
  return prompt.find(TagOf(number)) != std::string_view::npos;
}

Chat ChatWithCall(CallForm form, const char* id) {
  const std::string value = TagOf(1);
  const Value arguments = form.arguments_as_text ? Value(fmt::format(R"({{"key": "{}"}})", value))
                                                 : Value(Dict{{"key", value}});
  const Dict call = {{"id", id},
                     {"type", "function"},
                     {"function", Dict{{"name", TagOf(0)}, {"arguments", arguments}}}};
  Chat chat{.messages = {{"user", "Hello."},
                         {"assistant", "", {{"tool_calls", List{Value(call)}}}},
                         {"tool", TagOf(2), {{"name", "tool"}, {"tool_call_id", id}}}}};
  if (form.null_content) chat.messages[1].content.reset();
  return chat;
}

std::string RenderCall(const ChatTemplate& chat_template, CallForm form) {
  const auto rendered = chat_template.Render(ChatWithCall(form), kMiB, {.null_content = true});
  return rendered.ok() ? rendered->text : "";
}

CallForm FindCallForm(const ChatTemplate& chat_template) {
  for (const bool null_content : {false, true}) {
    for (const bool arguments_as_text : {false, true}) {
      const CallForm form{arguments_as_text, null_content};
      const std::string prompt = RenderCall(chat_template, form);
      // A template that prints an object where it expects text writes Python's form of it.
      const bool is_python = prompt.find("{'key': ") != std::string::npos;
      if (!is_python && HasTag(prompt, 1)) return form;
    }
  }
  return {};
}

bool WritesCallsWithoutNames(const ChatTemplate& chat_template, CallForm form) {
  if (chat_template.source().find("arguments") == std::string::npos) return false;
  const std::string prompt = RenderCall(chat_template, form);
  return !prompt.empty() && !HasTag(prompt, 0);
}

}  // namespace cistern
