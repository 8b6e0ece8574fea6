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
#include "scheduler/engine/served_model.h"
#include "scheduler/text/text_stream.h"

namespace cistern {

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr int kMaxSequencesPerRequest = 2048;
inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxStopStringBytes = 1024;
inline constexpr int kMaxLabelBytes = 256;  // A request id or a cache salt.

absl::Status CheckStopStrings(const std::vector<std::string>& stops);

// A request that can be run to its end. Only the validator makes one.
class ValidRequest {
 public:
  std::string id;
  KeyId key = KeyId::kNone;
  std::vector<Task> tasks;  // One for each prompt.
  std::shared_ptr<const TextRules> text_rules;
  bool wants_logprobs = false;
  bool stream = true;
  int64_t reply_bytes = 0;

  // Choices are numbered through the request: those of the first prompt, then the second's.
  int choices_per_prompt() const { return tasks.front().num_choices; }
  int num_choices() const { return static_cast<int>(tasks.size()) * choices_per_prompt(); }
  int PromptOf(int choice) const { return choice / choices_per_prompt(); }
  const SamplingParams& sampling() const { return *tasks.front().sampling; }

 private:
  friend class Validator;
  ValidRequest() = default;
};

// Checks every field of a request, fills in the defaults and tokenises. It keeps no state, so a
// refusal leaves nothing behind. Thread-safe, but slow for a long text: call it through Intake.
class Validator {
 public:
  // `model` must outlive the validator and every request that it passes.
  Validator(const ServedModel& model, const Capacity& capacity, const ServingLimits& limits);

  // The most that a call holds at once, its draft included, for a body of this size.
  static int64_t WorkingBytes(int64_t body_bytes, int64_t draft_bytes);

  // The validator for a body of this size. A template can make far more text than it was given, so
  // this bounds it by what the plan counts for the body's lane of the Intake.
  Validator ForBody(int64_t body_bytes) const;

  absl::StatusOr<ValidRequest> Validate(RequestDraft draft) const;

  // The tokens that Validate would give the prompt, even if they are more than the context holds.
  absl::StatusOr<std::vector<TokenId>> Tokenize(Prompt prompt,
                                                std::optional<bool> add_special_tokens) const;

  // Refuses an id outside the vocabulary, and a text of more than `max_bytes`.
  absl::StatusOr<std::string> Detokenize(std::span<const TokenId> tokens, bool skip_special_tokens,
                                         int64_t max_bytes) const;

 private:
  absl::StatusOr<Task> MakeTask(Prompt prompt, const RequestDraft& draft) const;
  absl::StatusOr<std::vector<TokenId>> TokensOf(Prompt prompt, std::optional<bool> add_special,
                                                int64_t max_tokens) const;
  absl::StatusOr<std::vector<TokenId>> TokensOfChat(Chat chat, bool add_special,
                                                    int64_t max_tokens) const;

  const ServedModel& model_;
  Capacity capacity_;
  int64_t max_request_bytes_;
  int64_t lane_bytes_;
};

}  // namespace cistern
