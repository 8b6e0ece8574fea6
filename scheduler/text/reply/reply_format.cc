#include "scheduler/text/reply/reply_format.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "scheduler/text/chat/chat_probe.h"
#include "scheduler/text/reply/syntax.h"

namespace cistern {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

constexpr std::string_view kDescription = "Tells7305";

// What the template makes of a tool, a call to it and its result, as CallSyntax::sign expects it.
std::string RenderProbe(const ChatTemplate& chat_template) {
  const Dict properties = {{"key", Dict{{"type", "string"}, {"description", "Any."}}}};
  const Dict parameters = {
      {"type", "object"}, {"properties", properties}, {"required", List{Value("key")}}};
  const Dict function = {
      {"name", TagOf(0)}, {"description", kDescription}, {"parameters", parameters}};
  Chat with_call = ChatWithCall(FindCallForm(chat_template));
  with_call.template_kwargs = {
      {"tools", List{Value(Dict{{"type", "function"}, {"function", function}})}}};
  const Chat with_field{.messages = {{"system", "Hello.", {{"tools", "[]"}}}, {"user", "Hello."}}};

  std::string probe;
  for (const Chat& chat : {with_call, with_field}) {
    const auto rendered = chat_template.Render(chat, kMiB, {.null_content = true});
    if (rendered.ok()) probe += rendered->text;
  }
  std::erase_if(probe, absl::ascii_isspace);
  return absl::StrReplaceAll(probe, {{TagOf(0), "probe"}});
}

// The syntaxes that a flag's value names: all of them for "auto", and none for "none".
template <typename Syntax>
absl::StatusOr<std::vector<const Syntax*>> Candidates(std::span<const Syntax> syntaxes,
                                                      std::string_view flag,
                                                      const std::string& value) {
  std::vector<const Syntax*> candidates;
  std::set<std::string_view> names;
  for (const Syntax& syntax : syntaxes) {
    names.insert(syntax.names.begin(), syntax.names.end());
    if (value == "auto" || std::ranges::count(syntax.names, value) > 0) {
      candidates.push_back(&syntax);
    }
  }
  names.erase("");
  if (value == "auto" || value == "none" || names.contains(value)) return candidates;
  return Invalid("{} '{}' is not known. Use auto, none or one of: {}", flag, value,
                 absl::StrJoin(std::vector<std::string>(names.begin(), names.end()), ", "));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const ReplyFormat>> ReplyFormat::Find(
    const ChatTemplate& chat_template, const Tokenizer& tokenizer,
    const ChatTemplateOptions& options) {
  std::shared_ptr<ReplyFormat> format(new ReplyFormat(tokenizer));
  RETURN_IF_ERROR(format->FindCalls(chat_template, options.tool_call_parser));
  RETURN_IF_ERROR(format->FindReasoning(chat_template, options.reasoning_parser));
  if (format->calls_ != nullptr) format->FindCallTokens();
  return format;
}

absl::Status ReplyFormat::FindCalls(const ChatTemplate& chat_template, const std::string& parser) {
  ASSIGN_OR_RETURN(const auto candidates, Candidates(CallSyntaxes(), "--tool-call-parser", parser));
  const std::string probe = RenderProbe(chat_template);
  const bool shows_tools = probe.find(kDescription) != std::string::npos;
  for (const CallSyntax* syntax : candidates) {
    const bool can_offer_tools = shows_tools || syntax->prompt == ToolPrompt::kSystemField;
    if (can_offer_tools && probe.find(syntax->sign) != std::string::npos) {
      calls_ = syntax;
      tool_prompt_ = syntax->prompt;
      return absl::OkStatus();
    }
  }

  calls_ = candidates.empty() ? nullptr : candidates.front();
  if (shows_tools && parser != "auto") return absl::OkStatus();  // The operator knows the model.
  if (calls_ != nullptr && calls_ != &CallSyntaxes().front()) {
    return Invalid(
        "--tool-call-parser {} needs a chat template that describes tools, and the model's does "
        "not. Give one with --chat-template, or leave the flag out to use Hermes's format",
        parser);
  }
  tool_prompt_ = ToolPrompt::kHermesText;
  if (shows_tools) {
    notices_.emplace_back(
        "the chat template's format for tool calls is not known, so tools are offered in Hermes's "
        "format, which the model may follow less well. See --tool-call-parser");
  }
  return absl::OkStatus();
}

absl::Status ReplyFormat::FindReasoning(const ChatTemplate& chat_template,
                                        const std::string& parser) {
  ASSIGN_OR_RETURN(const auto candidates,
                   Candidates(ReasoningSyntaxes(), "--reasoning-parser", parser));
  const std::set<std::string> literals = chat_template.Words().literals;
  const auto in_template = std::ranges::find_if(ReasoningSyntaxes(), [&](const auto& syntax) {
    return std::ranges::any_of(literals, [&](std::string_view text) {
      return text.find(syntax.open) != std::string::npos ||
             text.find(syntax.close) != std::string::npos;
    });
  });
  const bool is_in_template = in_template != ReasoningSyntaxes().end();
  if (parser == "none") {
    ignores_reasoning_ = is_in_template;
  } else if (parser != "auto") {
    reasoning_ = candidates.front();
  } else if (is_in_template) {
    reasoning_ = &*in_template;
  }
  return absl::OkStatus();
}

void ReplyFormat::FindCallTokens() {
  if (!calls_->stop_token.empty()) end_of_calls_ = tokenizer_.FindToken(calls_->stop_token);
  if (!calls_->may_be_bare) return;
  for (TokenId token = 0; token < tokenizer_.vocab_size(); ++token) {
    const std::string_view text = tokenizer_.TokenBytes(token);
    const auto first = std::ranges::find_if_not(text, absl::ascii_isspace);
    if (first == text.end() || *first == '{' || text == calls_->open ||
        tokenizer_.IsSpecial(token)) {
      bare_call_tokens_.push_back(token);
    }
  }
}

}  // namespace cistern
