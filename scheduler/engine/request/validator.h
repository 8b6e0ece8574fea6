#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/capacity.h"
#include "common/serving_limits.h"
#include "common/status.h"
#include "scheduler/core/task.h"
#include "scheduler/engine/request/request_draft.h"
#include "scheduler/engine/request/valid_request.h"
#include "scheduler/engine/served_model.h"

namespace cistern {

struct ReplyWishes;

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr int kMaxSequencesPerRequest = 2048;
inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxStopStringBytes = 1024;
inline constexpr int kMaxLabelBytes = 256;  // A request id or a cache salt.

absl::Status CheckStopStrings(const std::vector<std::string>& stops);

// Checks every field of a request, fills in the defaults and tokenises. It keeps no state, so a
// refusal leaves nothing behind. Thread-safe, but slow for a long text: call it through Intake.
class Validator {
 public:
  // `model` must outlive the validator and every request that it passes.
  Validator(const ServedModel& model, const Capacity& capacity, const ServingLimits& limits);

  // The most that a call holds at once, its draft included, for a body of this size.
  static int64_t WorkingBytes(int64_t body_bytes, int64_t draft_bytes);

  // The validator for a body of this size. A template can make far more text than it was given, so
  // the text is limited to what the plan allows the Intake thread that takes such a body.
  Validator ForBody(int64_t body_bytes) const;

  absl::StatusOr<ValidRequest> Validate(RequestDraft draft) const;

  // The tokens that Validate would give the prompt, even if they are more than the context holds.
  absl::StatusOr<std::vector<TokenId>> Tokenize(Prompt prompt,
                                                std::optional<bool> add_special_tokens) const;

  // Refuses an id outside the vocabulary, and a text of more than `max_bytes`.
  absl::StatusOr<std::string> Detokenize(std::span<const TokenId> tokens, bool skip_special_tokens,
                                         int64_t max_bytes) const;

 private:
  absl::Status AddReplyPlan(ReplyWishes wishes, bool ignore_eos, ValidRequest& request) const;
  absl::StatusOr<Task> MakeTask(Prompt prompt, const RequestDraft& draft) const;
  absl::StatusOr<std::vector<TokenId>> TokensOf(Prompt prompt, std::optional<bool> add_special,
                                                int64_t max_tokens) const;
  absl::StatusOr<std::vector<TokenId>> TokensOfChat(Chat chat, bool add_special,
                                                    int64_t max_tokens) const;

  const ServedModel& model_;
  Capacity capacity_;
  int64_t max_request_bytes_;
  int64_t max_body_bytes_;  // Of the Intake thread that it runs on.
  bool has_grammar_process_;
};

}  // namespace cistern
