#include "scheduler/engine/request/sampling_check.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "common/field_error.h"
#include "common/utf8.h"

namespace cistern {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

// Written so that NaN fails.
absl::Status SetReal(std::string_view field, std::optional<double> value, double low, double high,
                     float& target) {
  if (!value) return absl::OkStatus();
  if (*value >= low && *value <= high) {
    target = static_cast<float>(*value);
    return absl::OkStatus();
  }
  return InvalidField(field, "must be from {} to {}, not {}", low, high, *value);
}

absl::StatusOr<std::vector<LogitBias>> CheckLogitBias(const SamplingDraft& draft, int vocab_size) {
  if (std::cmp_greater(draft.logit_bias.size(), kMaxLogitBiases)) {
    return InvalidField("logit_bias", "has more than {} entries", kMaxLogitBiases);
  }
  std::map<TokenId, float> by_token;  // The last entry for a token counts.
  for (const auto& [token, bias] : draft.logit_bias) {
    RETURN_IF_ERROR(CheckToken("logit_bias", token, vocab_size));
    RETURN_IF_ERROR(SetReal("logit_bias", bias, -100, 100, by_token[static_cast<TokenId>(token)]));
  }
  std::vector<LogitBias> biases;
  biases.reserve(by_token.size());
  for (const auto& [token, bias] : by_token) biases.push_back({token, bias});
  return biases;
}

absl::StatusOr<std::vector<TokenId>> CheckStopTokens(const SamplingDraft& draft,
                                                     const ServedModel& model) {
  std::set<TokenId> tokens;
  if (!draft.ignore_eos) tokens.insert(model.eos_tokens.begin(), model.eos_tokens.end());
  for (const int64_t token : draft.stop_token_ids) {
    RETURN_IF_ERROR(CheckToken("stop_token_ids", token, model.vocab_size));
    tokens.insert(static_cast<TokenId>(token));
    if (std::cmp_greater(tokens.size(), kMaxStopTokens)) {
      return InvalidField("stop_token_ids", "with the model's own, there are more than {}",
                          kMaxStopTokens);
    }
  }
  return std::vector<TokenId>(tokens.begin(), tokens.end());
}

}  // namespace

absl::StatusOr<int> CheckInteger(std::string_view field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return static_cast<int>(value);
  return InvalidField(field, "must be from {} to {}, not {}", low, high, value);
}

absl::Status CheckText(std::string_view field, std::string_view text, size_t max_bytes) {
  if (text.size() > max_bytes) return InvalidField(field, "is longer than {} bytes", max_bytes);
  if (!IsValidUtf8(text)) return FieldError(field, "is not valid UTF-8");
  return absl::OkStatus();
}

absl::StatusOr<int> CheckNumTop(std::string_view field, int64_t value, int vocab_size) {
  ASSIGN_OR_RETURN(const int num_top, CheckInteger(field, value, 0, kMaxTopLogprobs));
  return std::min(num_top, vocab_size);
}

absl::Status CheckToken(std::string_view field, int64_t token, int vocab_size) {
  if (token >= 0 && token < vocab_size) return absl::OkStatus();
  return InvalidField(field, "token id {} is outside the vocabulary of {}", token, vocab_size);
}

absl::StatusOr<SamplingRules> CheckRules(const SamplingDraft& draft, SamplingRules defaults) {
  SamplingRules rules = defaults;
  RETURN_IF_ERROR(SetReal("temperature", draft.temperature, 0, 1e6, rules.temperature));
  RETURN_IF_ERROR(SetReal("top_p", draft.top_p, 0, 1, rules.top_p));
  RETURN_IF_ERROR(SetReal("min_p", draft.min_p, 0, 1, rules.min_p));
  RETURN_IF_ERROR(
      SetReal("repetition_penalty", draft.repetition_penalty, 1e-6, 1e6, rules.repetition_penalty));
  RETURN_IF_ERROR(
      SetReal("frequency_penalty", draft.frequency_penalty, -2, 2, rules.frequency_penalty));
  RETURN_IF_ERROR(
      SetReal("presence_penalty", draft.presence_penalty, -2, 2, rules.presence_penalty));
  if (draft.top_k) {
    ASSIGN_OR_RETURN(const int top_k, CheckInteger("top_k", *draft.top_k, -1, kMaxInt));
    rules.top_k = std::max(top_k, 0);
  }
  return rules;
}

absl::StatusOr<SamplingParams> CheckSampling(const SamplingDraft& draft, const ServedModel& model) {
  SamplingParams sampling;
  ASSIGN_OR_RETURN(sampling.rules, CheckRules(draft, model.default_rules));
  if (sampling.rules.top_k >= model.vocab_size) sampling.rules.top_k = 0;
  ASSIGN_OR_RETURN(sampling.logit_bias, CheckLogitBias(draft, model.vocab_size));
  ASSIGN_OR_RETURN(sampling.stop_tokens, CheckStopTokens(draft, model));
  ASSIGN_OR_RETURN(sampling.min_tokens,
                   CheckInteger("min_tokens", draft.min_tokens.value_or(0), 0, kMaxInt));
  ASSIGN_OR_RETURN(sampling.num_top_logprobs,
                   CheckNumTop("logprobs", draft.logprobs.value_or(0), model.vocab_size));
  return sampling;
}

}  // namespace cistern
