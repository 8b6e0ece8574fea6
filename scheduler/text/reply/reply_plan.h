// The entry point of this folder: what a request's reply may look like, and how it is read.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/grammar.h"
#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/chat/tools.h"
#include "scheduler/text/reply/constraint.h"

namespace cistern {

class ReplyFormat;
class ReplyRules;

// What a request asks of its reply. The caller has checked each field against its limits: tools'
// names are distinct and have only letters, digits, '_', '-', '.' and ':', a chosen name is among
// them, and a budget is not negative. No schema or pattern need be valid.
struct ReplyWishes {
  const ReplyFormat* format = nullptr;  // Null unless the prompt is a chat. Outlives the plan.
  std::span<const TokenId> prompt;      // The chat's. Its end says whether the thinking has begun.
  bool continues_message = false;       // The prompt ends inside an assistant's message.
  bool splits_reasoning = true;         // As in Chat.
  bool must_not_reason = false;         // Even if the prompt opens the reasoning.
  ToolUse tool_use;
  std::optional<Constraint> constraint;
  std::optional<int64_t> thinking_token_budget;
};

struct ReplyPlan {
  std::shared_ptr<const ReplyRules> rules;  // Null if all of the text is the answer.
  std::shared_ptr<const Grammar> grammar;   // Null if the reply is free.

  // The request's field that cannot be honoured without the grammar. Empty if the grammar only
  // keeps optional calls well formed, so that a server with no grammar process may drop it.
  std::string grammar_needed_by;
};

// The most heap that PlanReply holds beyond its argument, with its result.
int64_t PlanReplyBytes(const ReplyWishes& wishes);

// INVALID_ARGUMENT, with the field, if the model's format cannot give what is asked.
absl::StatusOr<ReplyPlan> PlanReply(ReplyWishes wishes);

}  // namespace cistern
