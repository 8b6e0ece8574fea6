#include "scheduler/text/reply/reply_plan.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/field_error.h"
#include "scheduler/text/reply/reply_format.h"
#include "scheduler/text/reply/reply_grammar.h"
#include "scheduler/text/reply/reply_rules.h"

namespace cistern {
namespace {

// Reads the prompt backwards to the last marker of reasoning. In a new turn, only white space may
// follow that. In a message that is continued, anything but the special token that began the turn.
Thinking FindThinking(const ReplyWishes& wishes) {
  if (wishes.format == nullptr || wishes.format->reasoning() == nullptr) return Thinking::kOver;
  if (!wishes.splits_reasoning) return Thinking::kOver;
  const ReasoningSyntax& syntax = *wishes.format->reasoning();
  const Tokenizer& tokenizer = wishes.format->tokenizer();
  const size_t marker_bytes = std::max(syntax.open.size(), syntax.close.size());

  std::string text;  // A token, and enough of what follows to hold a marker that begins in it.
  size_t num_later_bytes = 0;  // From the start of `text` to the end, without white space.
  for (const TokenId token : wishes.prompt | std::views::reverse) {
    const std::string_view bytes = tokenizer.TokenBytes(token);
    text.resize(std::min(text.size(), marker_bytes));
    text.insert(0, bytes);
    num_later_bytes += bytes.size() - std::ranges::count_if(bytes, absl::ascii_isspace);

    const size_t open = text.rfind(syntax.open);
    const size_t close = text.rfind(syntax.close);
    if (open != std::string::npos || close != std::string::npos) {
      const bool is_open =
          close == std::string::npos || (open != std::string::npos && open > close);
      const size_t begin = is_open ? open : close;
      num_later_bytes -= begin - std::count_if(text.data(), &text[begin], absl::ascii_isspace);
      const bool is_last = num_later_bytes == (is_open ? syntax.open : syntax.close).size();
      if (!is_last && !wishes.continues_message) break;
      if (!is_open) return Thinking::kOver;
      return is_last ? Thinking::kOpened : Thinking::kUnderway;
    }
    if (wishes.continues_message ? tokenizer.IsSpecial(token) : num_later_bytes > marker_bytes) {
      break;
    }
  }
  return wishes.continues_message ? Thinking::kOver : Thinking::kPossible;
}

// The field that asks for more than that calls be well formed, or else empty.
std::string FieldThatNeedsCalls(const ToolUse& tool_use) {
  if (!tool_use.allows_calls()) return "";
  if (tool_use.choice != ToolChoice::kAuto) return "tool_choice";
  const auto strict = std::ranges::find_if(tool_use.tools, &Tool::strict);
  if (strict != tool_use.tools.end()) return strict->field;
  return tool_use.parallel ? "" : "parallel_tool_calls";
}

ReplyRules RulesFor(const ReplyWishes& wishes) {
  ReplyRules rules;
  rules.is_constrained = wishes.constraint.has_value();
  rules.thinking = FindThinking(wishes);
  if (rules.thinking != Thinking::kOver) rules.reasoning = wishes.format->reasoning();
  if (wishes.tool_use.allows_calls()) rules.calls = wishes.format->calls();
  if (rules.calls == nullptr) return rules;

  rules.tool_names.reserve(wishes.tool_use.tools.size());
  for (const Tool& tool : wishes.tool_use.tools) {
    rules.tool_names.push_back(tool.name);
    if (rules.calls->style == ArgumentStyle::kXml) {
      rules.parameter_types.Add(tool.name, tool.parameters);
    }
  }
  std::ranges::sort(rules.tool_names);
  rules.parameter_types.Seal();
  return rules;
}

// Such a token is not written in text, and a grammar of plain text would forbid it.
bool HasSpecialReasoningMarker(const ReplyFormat& format) {
  if (format.reasoning() == nullptr) return false;
  const std::optional<TokenId> close = format.tokenizer().FindToken(format.reasoning()->close);
  return close && format.tokenizer().IsSpecial(*close);
}

absl::Status CheckFormatCanDo(const ReplyWishes& wishes) {
  const ReplyFormat* format = wishes.format;
  if (format == nullptr && !wishes.tool_use.tools.empty()) {
    return FieldError("tools", "are only for a chat");
  }
  if (wishes.thinking_token_budget && (format == nullptr || format->ignores_reasoning())) {
    return FieldError(
        "thinking_token_budget",
        format == nullptr ? "is only for a chat" : "cannot be kept under --reasoning-parser none");
  }
  if (wishes.thinking_token_budget && !wishes.splits_reasoning) {
    return FieldError("thinking_token_budget", "cannot be kept if reasoning stays in the text");
  }
  if (!wishes.splits_reasoning && format != nullptr && HasSpecialReasoningMarker(*format)) {
    return Invalid("reasoning cannot stay in the text, as this model marks it with special tokens");
  }
  const std::string field = FieldThatNeedsCalls(wishes.tool_use);
  if (format != nullptr && format->calls() == nullptr && !field.empty()) {
    return FieldError(field, "cannot be enforced under --tool-call-parser none");
  }
  return absl::OkStatus();
}

}  // namespace

int64_t PlanReplyBytes(const ReplyWishes& wishes) {
  // The structure is copied as each level wraps it, so about this many copies are alive at once.
  constexpr size_t kNumCopies = 6;
  constexpr size_t kCallBytes = 768;   // The structure of one, besides its name.
  constexpr size_t kChoiceBytes = 40;  // The same, besides its text.

  size_t structure_bytes = 4 * kKiB;
  size_t other_bytes = 0;
  for (const Tool& tool : wishes.tool_use.tools) {
    structure_bytes += 2 * (kCallBytes + tool.name.size());
    other_bytes += 3 * tool.parameters.size();
  }
  if (!wishes.tool_use.tools.empty() && wishes.format != nullptr) {
    structure_bytes += 8 * wishes.format->bare_call_tokens().size();
    other_bytes += ParameterTypes::kWorkingBytes;
  }
  if (wishes.constraint) {
    for (const std::string& choice : wishes.constraint->choices) {
      const size_t num_escaped = choice.size() - std::ranges::count_if(choice, absl::ascii_isalnum);
      structure_bytes += kChoiceBytes + choice.size() + 5 * num_escaped;
    }
  }
  return static_cast<int64_t>(kNumCopies * structure_bytes + other_bytes);
}

absl::StatusOr<ReplyPlan> PlanReply(ReplyWishes wishes) {
  RETURN_IF_ERROR(CheckFormatCanDo(wishes));
  ToolUse& tool_use = wishes.tool_use;
  if (tool_use.choice == ToolChoice::kNamed) {
    std::erase_if(tool_use.tools,
                  [&](const Tool& tool) { return tool.name != tool_use.chosen_name; });
  }
  ReplyRules rules = RulesFor(wishes);

  ReplyPlan plan{.grammar_needed_by = FieldThatNeedsCalls(tool_use)};
  if (wishes.thinking_token_budget && rules.thinking != Thinking::kOver) {
    plan.grammar_needed_by = "thinking_token_budget";
  }
  if (wishes.must_not_reason && rules.thinking == Thinking::kOpened) {
    wishes.thinking_token_budget = 0;
    plan.grammar_needed_by = "reasoning_effort";
  }
  if (wishes.constraint) plan.grammar_needed_by = wishes.constraint->field;
  const bool guards_calls = !tool_use.tools.empty() && wishes.format->calls() != nullptr;
  if (guards_calls || !plan.grammar_needed_by.empty()) {
    ASSIGN_OR_RETURN(Grammar grammar, MakeReplyGrammar(rules, wishes));
    plan.grammar = std::make_shared<const Grammar>(std::move(grammar));
  }
  if (rules.reasoning != nullptr || rules.calls != nullptr) {
    plan.rules = std::make_shared<const ReplyRules>(std::move(rules));
  }
  return plan;
}

}  // namespace cistern
