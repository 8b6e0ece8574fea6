#pragma once

#include "common/grammar.h"
#include "common/status.h"
#include "scheduler/text/reply/reply_plan.h"
#include "scheduler/text/reply/reply_rules.h"

namespace cistern {

// The grammar of the replies that `rules` read. The schemas and patterns are moved from `wishes`,
// which has only the tools that may be called.
absl::StatusOr<Grammar> MakeReplyGrammar(const ReplyRules& rules, ReplyWishes& wishes);

}  // namespace cistern
