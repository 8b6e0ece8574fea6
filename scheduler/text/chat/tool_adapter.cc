#include "scheduler/text/chat/tool_adapter.h"

#include <algorithm>
#include <utility>

#include "common/stable_hash.h"
#include "scheduler/text/chat/tool_calls.h"
#include "scheduler/text/chat/tool_preludes.h"
#include "scheduler/text/jinja/text.h"

namespace cistern {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;
using Kind = Value::Kind;

constexpr size_t kShortIdBytes = 9;  // Mistral's templates refuse an id of any other length.

Value NoParameters() { return Dict{{"type", "object"}, {"properties", Dict{}}}; }

Tool SampleTool(std::string name = "tool") {
  const Dict key = {{"type", "string"}, {"description", "A key."}};
  return {.name = std::move(name),
          .description = "A tool.",
          .schema = Dict{
              {"type", "object"}, {"properties", Dict{{"key", key}}}, {"required", List{"key"}}}};
}

std::string_view TextOf(const Dict& dict, std::string_view key) {
  const Value* value = jinja::Find(dict, key);
  return value != nullptr && value->is(Kind::kString) ? value->as_string() : "";
}

// The same id always becomes the same short one, so the prefix cache still hits.
void ShortenId(Dict& dict, std::string_view key) {
  const std::string_view id = TextOf(dict, key);
  if (id.size() == kShortIdBytes) return;
  Set(dict, key, fmt::format("{:016x}", StableHash().Add(id).value()).substr(16 - kShortIdBytes));
}

void ShortenIds(ChatMessage& message) {
  if (message.role == "tool") ShortenId(message.other_fields, "tool_call_id");
  const auto sent = ToolCallsOf(message);
  if (sent.empty()) return;
  List calls(sent.begin(), sent.end());
  for (Value& call : calls) {
    if (!call.is(Kind::kDict)) continue;
    Dict fields = call.as_dict();
    ShortenId(fields, "id");
    call = std::move(fields);
  }
  Replace(message.other_fields, "tool_calls", std::move(calls));
}

// OpenAI's API names a result's tool only through the id of its call.
void NameResults(std::vector<ChatMessage>& messages) {
  constexpr size_t kMaxCallsSearched = 1024;  // For each result, so that the work stays linear.
  std::span<const Value> calls;
  for (ChatMessage& message : messages) {
    if (message.role == "assistant") calls = ToolCallsOf(message);
    if (message.role != "tool" || jinja::Find(message.other_fields, "name") != nullptr) continue;
    const std::string_view id = TextOf(message.other_fields, "tool_call_id");
    for (const Value& call : calls.first(std::min(calls.size(), kMaxCallsSearched))) {
      const Value* name = FindFunctionField(call, "name");
      if (name == nullptr || TextOf(call.as_dict(), "id") != id) continue;
      Set(message.other_fields, "name", *name);
      break;
    }
  }
}

// What the template says in place of a missing system message. It may hold today's date, so it is
// found anew for each chat.
std::string DefaultSystemText(const ChatTemplate& chat_template, int64_t max_bytes) {
  const auto render = [&](std::vector<ChatMessage> messages) {
    auto rendered = chat_template.Render({.messages = std::move(messages)}, max_bytes);
    return rendered.ok() ? std::move(rendered->text) : "";
  };
  const std::string tag = TagOf(0);
  const std::string with = render({{"system", tag}, {"user", "Hello."}});
  const size_t begin = with.find(tag);
  if (begin == std::string::npos) return "";
  const std::string_view before = std::string_view(with).substr(0, begin);
  const std::string_view after = std::string_view(with).substr(begin + tag.size());

  const std::string without = render({{"user", "Hello."}});
  const size_t frame_bytes = before.size() + after.size();
  if (without.size() < frame_bytes || !without.starts_with(before) || !without.ends_with(after)) {
    return "";
  }
  return without.substr(begin, without.size() - frame_bytes);
}

}  // namespace

ToolAdapter::ToolAdapter(const ChatTemplate& chat_template, ToolPrompt tool_prompt,
                         CallForm call_form)
    : template_(chat_template), tool_prompt_(tool_prompt), call_form_(call_form) {
  const Chat question{.messages = {{"user", "Hello."}}};
  needs_every_field_ = uses_template() && Render(question, {.name = "tool"}).empty();
  needs_short_ids_ = Render(ChatWithCall(call_form, "a_longer_id"), SampleTool()).empty() &&
                     !Render(ChatWithCall(call_form), SampleTool()).empty();
  prelude_ = FindPrelude();
}

int64_t ToolAdapter::AddedBytes(const Chat& chat) const {
  constexpr int64_t kToolBytes = 1536;  // Up to four dicts, with their keys.
  constexpr int64_t kFieldBytes = 320;  // A key, a short value and their slot.
  const auto& tools = chat.tool_use.tools;
  if (tools.empty() && !needs_short_ids_) return 0;
  int64_t bytes = std::ssize(tools) * kToolBytes;
  for (const ChatMessage& message : chat.messages) {
    if (message.role == "tool") bytes += 2 * kFieldBytes;
    if (needs_short_ids_) bytes += std::ssize(ToolCallsOf(message)) * kFieldBytes;
  }
  return bytes;
}

void ToolAdapter::Adapt(Chat& chat, int64_t max_bytes) const {
  std::vector<Tool> tools = std::exchange(chat.tool_use.tools, {});
  if (!tools.empty() && uses_template()) NameResults(chat.messages);
  if (needs_short_ids_) std::ranges::for_each(chat.messages, ShortenIds);
  if (tools.empty()) return;

  if (!uses_template()) {
    const bool is_needed = !chat.messages.empty() && chat.messages.front().role != "system";
    Set(chat.template_kwargs, preludes::kDefaultSystemVariable,
        jinja::Authored(is_needed ? DefaultSystemText(template_, max_bytes) : ""));
  }
  List descriptions;
  descriptions.reserve(tools.size());
  for (Tool& tool : tools) descriptions.push_back(Describe(std::move(tool)));
  Set(chat.template_kwargs, variable(), std::move(descriptions));
}

void ToolAdapter::UseOneTool(Chat& chat, std::string name) const {
  Set(chat.template_kwargs, variable(), List{Describe(SampleTool(std::move(name)))});
}

const char* ToolAdapter::variable() const {
  return uses_template() ? "tools" : preludes::kToolsVariable;
}

// OpenAI's form, which transformers hands to a template as it is. `strict` is not for the model.
Value ToolAdapter::Describe(Tool tool) const {
  Dict function;
  function.reserve(3);
  function.emplace_back("name", std::move(tool.name));
  if (needs_every_field_ || !tool.description.empty()) {
    function.emplace_back("description", std::move(tool.description));
  }
  if (!tool.schema.is(Kind::kNone)) {
    function.emplace_back("parameters", std::move(tool.schema));
  } else if (needs_every_field_) {
    function.emplace_back("parameters", NoParameters());
  }
  return Dict{{"type", "function"}, {"function", std::move(function)}};
}

// With no prelude. Empty if the template refuses the chat.
std::string ToolAdapter::Render(Chat chat, Tool tool) const {
  Set(chat.template_kwargs, variable(), List{Describe(std::move(tool))});
  auto rendered =
      template_.Render(std::move(chat), kMiB, {.null_content = call_form_.null_content});
  return rendered.ok() ? std::move(rendered->text) : "";
}

std::string ToolAdapter::FindPrelude() const {
  const bool has_system_role = HasTag(RenderRoles(template_, {"system", "user"}), 0);
  const std::string_view system_fix = has_system_role ? "" : preludes::kSystemInFirstUserText;
  switch (tool_prompt_) {
    case ToolPrompt::kHermesText:
      return fmt::format("{}{}{}{}{}{}", preludes::kHermesCalls, preludes::kCallsAsText,
                         preludes::kResultsAsUserText, preludes::kEnsureSystemMessage,
                         preludes::kToolsAsSystemText, system_fix);
    case ToolPrompt::kSystemField:
      return fmt::format("{}{}{}{}", preludes::kPhiCalls, preludes::kCallsAsText,
                         preludes::kEnsureSystemMessage, preludes::kToolsAsSystemField);
    case ToolPrompt::kTemplateWithoutCalls:
      return fmt::format("{}{}", preludes::kGraniteCalls, preludes::kCallsAsText);
    case ToolPrompt::kTemplate:
      break;
  }

  // Some templates list the tools, and leave calls or results to the client.
  std::string prelude;
  Chat chat = ChatWithCall(call_form_);
  const std::string prompt = Render(chat, SampleTool());
  if (!HasTag(prompt, 0) && !HasTag(prompt, 1))
    prelude.append(preludes::kHermesCalls).append(preludes::kCallsAsText);
  if (!HasTag(prompt, 2)) prelude.append(preludes::kResultsAsUserText);

  chat.messages.insert(chat.messages.begin(), {"system", TagOf(3)});
  const std::string with_system = Render(std::move(chat), SampleTool());
  if (has_system_role && !with_system.empty() && !HasTag(with_system, 3)) {
    prelude.append(preludes::kSystemInLastUserText);
  }
  return prelude;
}

}  // namespace cistern
