// Checks what a request asks of its reply: a constraint, tool calls and a budget for reasoning.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/sampling_params.h"
#include "common/status.h"
#include "common/units.h"
#include "scheduler/engine/request/request_draft.h"
#include "scheduler/engine/served_model.h"
#include "scheduler/text/reply/reply_plan.h"

namespace cistern {

inline constexpr int kMaxToolNameBytes = 128;
inline constexpr int kMaxConstraintChoices = 2048;

// For a constraint's text, and also for the schemas of all of a request's tools together.
inline constexpr int64_t kMaxGrammarTextBytes = 512 * kKiB;

// How a refusal ends if the server has no grammar process. A batch job stops at it.
inline constexpr std::string_view kNoGrammarMemory =
    "needs a grammar, and this server has no memory for grammars. Start it with more "
    "--grammar-memory, or a larger --memory";

absl::Status CheckToolUse(const ToolUse& tool_use);

// Checks those fields, and moves out of the draft what its prompt does not need. The result has no
// `prompt` yet, and only the tools that may be called.
absl::StatusOr<ReplyWishes> TakeReplyWishes(RequestDraft& draft, const ServedModel& model);

// What a grammar depends on. It needs the grammar process, and must be free to end the reply with a
// stop token, and to write any text before that.
struct GrammarConditions {
  const ServedModel& model;
  const SamplingParams& sampling;
  bool ignore_eos = false;
  bool has_process = false;
};

// If they are not met, refuses the request, or drops a grammar that the request can do without.
absl::Status CheckGrammarCanRun(ReplyPlan& plan, const GrammarConditions& conditions);

}  // namespace cistern
