// A request as a client sent it. Every API parses its requests into this one form. Numbers are 64
// bits wide, so that no parser has to narrow one before the validator has seen it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "common/ids.h"
#include "scheduler/engine/request/key_id.h"
#include "scheduler/text/chat/chat.h"
#include "scheduler/text/reply/constraint.h"

namespace cistern {

using Prompt = std::variant<std::string, std::vector<TokenId>, Chat>;

// Whatever is unset comes from the model's generation_config.json, or else is neutral.
struct SamplingDraft {
  std::optional<int64_t> max_tokens;  // Unset: until the context is full. 0 only scores.
  bool clamp_max_tokens = false;      // Cut it to what the context has left, and do not refuse it.
  std::optional<int64_t> min_tokens;
  std::optional<int64_t> n;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int64_t> top_k;  // 0 and -1 keep all.
  std::optional<double> min_p;
  std::optional<uint64_t> seed;
  std::optional<double> repetition_penalty;
  std::optional<double> presence_penalty;
  std::optional<double> frequency_penalty;
  std::vector<std::pair<int64_t, double>> logit_bias;
  std::vector<std::string> stop;
  std::vector<int64_t> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  std::optional<int64_t> logprobs;  // Set: report logprobs, with this many alternatives each.
};

struct PromptLogprobsDraft {
  int64_t start = 0;  // The first position to score. Position 0 has no logprob, so 0 means 1.
  int64_t top = 0;
  bool skip_start = false;  // Score only the positions after `start`.
};

struct RequestDraft {
  std::vector<Prompt> prompts;
  std::optional<bool> add_special_tokens;  // Unset: yes for text, no for a chat.
  SamplingDraft sampling;
  std::optional<PromptLogprobsDraft> prompt_logprobs;
  std::optional<Constraint> constraint;
  std::optional<int64_t> thinking_token_budget;  // For a chat.
  std::string request_id;  // For Abort and the log. Empty: the validator makes one up.
  std::string cache_salt;  // Requests share cached blocks only under the same salt and key.
  KeyId key = KeyId::kNone;

  // A stream is read with Generation::Next while it runs; a whole reply is read once it has ended.
  bool stream = true;

  std::string model_identity;  // If set, only the model with this identity may answer.

  // For errors: the validator's name for a field, and the name that the client's API gives it.
  std::vector<std::pair<std::string_view, std::string_view>> field_names;
};

}  // namespace cistern
