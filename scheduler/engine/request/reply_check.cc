#include "scheduler/engine/request/reply_check.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "common/field_error.h"
#include "common/utf8.h"
#include "scheduler/engine/request/sampling_check.h"
#include "scheduler/text/jinja/error.h"
#include "scheduler/text/reply/reply_format.h"

namespace cistern {
namespace {

// A name is written into prompts, grammars and replies, so it has no character that needs escaping.
bool IsToolName(std::string_view name) {
  const auto is_plain = [](char byte) {
    return absl::ascii_isalnum(byte) || byte == '_' || byte == '-' || byte == '.' || byte == ':';
  };
  return !name.empty() && std::ssize(name) <= kMaxToolNameBytes &&
         std::ranges::all_of(name, is_plain);
}

// For an error's message.
std::string Quoted(std::string_view name) {
  return fmt::format("'{}'", ToValidUtf8(jinja::Excerpt(name)));
}

absl::Status CheckTools(const std::vector<Tool>& tools, std::set<std::string_view>& names) {
  int64_t schema_bytes = 0;
  for (const Tool& tool : tools) {
    if (!IsToolName(tool.name)) {
      return InvalidField("tools",
                          "the name {} must have from 1 to {} characters: ASCII letters, digits, "
                          "'_', '-', '.' and ':'",
                          Quoted(tool.name), kMaxToolNameBytes);
    }
    if (!names.insert(tool.name).second) {
      return InvalidField("tools", "has more than one tool named '{}'", tool.name);
    }
    if (!IsValidUtf8(tool.description)) {
      return InvalidField("tools", "the description of '{}' is not valid UTF-8", tool.name);
    }
    schema_bytes += std::ssize(tool.parameters);
  }
  if (schema_bytes <= kMaxGrammarTextBytes) return absl::OkStatus();
  return InvalidField("tools", "their schemas are longer than {} bytes in all",
                      kMaxGrammarTextBytes);
}

absl::Status CheckChoices(const Constraint& constraint) {
  const std::vector<std::string>& choices = constraint.choices;
  if (choices.empty() || std::ssize(choices) > kMaxConstraintChoices) {
    return InvalidField(constraint.field, "must have from 1 to {} choices", kMaxConstraintChoices);
  }
  int64_t num_bytes = 0;
  for (const std::string& choice : choices) {
    if (choice.empty()) return FieldError(constraint.field, "has an empty choice");
    RETURN_IF_ERROR(CheckText(constraint.field, choice, kMaxGrammarTextBytes));
    num_bytes += std::ssize(choice);
  }
  if (num_bytes <= kMaxGrammarTextBytes) return absl::OkStatus();
  return InvalidField(constraint.field, "is longer than {} bytes in all", kMaxGrammarTextBytes);
}

// Only the grammar process parses the text.
absl::Status CheckConstraint(const Constraint& constraint) {
  if (constraint.kind == Constraint::Kind::kJsonObject) return absl::OkStatus();
  if (constraint.kind == Constraint::Kind::kChoice) return CheckChoices(constraint);
  if (constraint.text.empty()) return FieldError(constraint.field, "is empty");
  return CheckText(constraint.field, constraint.text, kMaxGrammarTextBytes);
}

// The prompt keeps each tool's description and `schema`, and the reply takes its `parameters`.
ToolUse TakeCallableTools(ToolUse& offered) {
  const std::set<std::string_view> allowed(offered.allowed_names.begin(),
                                           offered.allowed_names.end());
  ToolUse callable{.choice = offered.choice,
                   .chosen_name = std::move(offered.chosen_name),
                   .parallel = offered.parallel};
  callable.tools.reserve(offered.tools.size());
  for (Tool& tool : offered.tools) {
    if (!allowed.empty() && !allowed.contains(tool.name)) continue;
    callable.tools.push_back({.name = tool.name,
                              .parameters = std::move(tool.parameters),
                              .strict = tool.strict,
                              .field = std::move(tool.field)});
  }
  return callable;
}

// A grammar allows a stop token only at its end, so it could not write this one's text before that.
bool IsClientsTextToken(TokenId token, const ServedModel& model) {
  const bool is_models = std::ranges::count(model.eos_tokens, token) > 0 ||
                         (model.reply_format && model.reply_format->end_of_calls() == token);
  return !is_models && !model.tokenizer->IsSpecial(token) &&
         !model.tokenizer->TokenBytes(token).empty();
}

absl::Status WhyGrammarCannotRun(std::string_view field, const GrammarConditions& conditions) {
  const auto& [model, sampling, ignore_eos, has_process] = conditions;
  if (!has_process) return FieldError(field, kNoGrammarMemory);
  if (sampling.min_tokens > 0) {
    return InvalidField("min_tokens", "cannot go with {}, which may end the reply sooner", field);
  }
  for (const TokenId token : sampling.stop_tokens) {
    if (!IsClientsTextToken(token, model)) continue;
    return InvalidField("stop_token_ids",
                        "{} is not a special token, and {} may need its text. Use stop instead",
                        token, field);
  }
  if (!sampling.stop_tokens.empty()) return absl::OkStatus();
  if (ignore_eos) {
    return InvalidField("ignore_eos", "cannot go with {}, which needs a token to end the reply",
                        field);
  }
  return FieldError(field,
                    "needs a token to end the reply, and the model has none. Give stop_token_ids");
}

}  // namespace

absl::Status CheckToolUse(const ToolUse& tool_use) {
  std::set<std::string_view> names;
  RETURN_IF_ERROR(CheckTools(tool_use.tools, names));
  const auto check_offered = [&](std::string_view name) {
    if (names.contains(name)) return absl::OkStatus();
    return InvalidField("tool_choice", "names {}, which is not among the tools", Quoted(name));
  };
  for (const std::string& name : tool_use.allowed_names) RETURN_IF_ERROR(check_offered(name));
  if (tool_use.choice == ToolChoice::kRequired && names.empty()) {
    return FieldError("tool_choice", "requires a call, and there are no tools");
  }
  if (tool_use.choice != ToolChoice::kNamed) return absl::OkStatus();
  const std::vector<std::string>& allowed = tool_use.allowed_names;
  if (!allowed.empty() && std::ranges::count(allowed, tool_use.chosen_name) == 0) {
    return FieldError("tool_choice", "names a tool that it does not allow");
  }
  return check_offered(tool_use.chosen_name);
}

absl::StatusOr<ReplyWishes> TakeReplyWishes(RequestDraft& draft, const ServedModel& model) {
  constexpr std::string_view kBudget = "thinking_token_budget";
  if (draft.constraint) RETURN_IF_ERROR(CheckConstraint(*draft.constraint));
  ReplyWishes wishes{.constraint = std::move(draft.constraint),
                     .thinking_token_budget = draft.thinking_token_budget};
  Chat* chat = std::get_if<Chat>(&draft.prompts.front());
  if (draft.thinking_token_budget) {
    if (chat == nullptr) return FieldError(kBudget, "is only for a chat");
    RETURN_IF_ERROR(
        CheckInteger(kBudget, *draft.thinking_token_budget, 0, std::numeric_limits<int>::max())
            .status());
  }
  if (chat == nullptr) return wishes;

  RETURN_IF_ERROR(CheckToolUse(chat->tool_use));
  wishes.format = model.reply_format.get();
  wishes.continues_message = chat->continue_final_message;
  wishes.splits_reasoning = chat->splits_reasoning;
  wishes.must_not_reason = chat->reasoning_effort == "none" && !model.ignore_unknown_fields;
  wishes.tool_use = TakeCallableTools(chat->tool_use);
  return wishes;
}

absl::Status CheckGrammarCanRun(ReplyPlan& plan, const GrammarConditions& conditions) {
  if (plan.grammar == nullptr) return absl::OkStatus();
  absl::Status obstacle = WhyGrammarCannotRun(plan.grammar_needed_by, conditions);
  if (obstacle.ok() || !plan.grammar_needed_by.empty()) return obstacle;
  plan.grammar = nullptr;
  return absl::OkStatus();
}

}  // namespace cistern
