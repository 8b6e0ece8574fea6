#include "scheduler/api/grpc/request_codec.h"

#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "cistern/v1/inference.pb.h"
#include "common/field_error.h"
#include "scheduler/api/grpc/chat_codec.h"
#include "scheduler/api/grpc/parse_message.h"

namespace cistern::grpc_api {
namespace {

// Parses `request`, and moves into a draft what every kind of request has.
template <typename Request>
absl::StatusOr<RequestDraft> StartDraft(std::string_view bytes, Request& request) {
  int64_t overhead_bytes = 0;
  RETURN_IF_ERROR(ParseMessage(bytes, request, &overhead_bytes));
  RequestDraft draft;
  if (request.has_text()) draft.prompts.emplace_back(std::move(*request.mutable_text()));
  if (request.has_chat()) {
    ASSIGN_OR_RETURN(draft.prompts.emplace_back(),
                     ToChat(*request.mutable_chat(), std::ssize(bytes), overhead_bytes));
  }
  if constexpr (requires { request.token_ids(); }) {
    if (const auto& ids = request.token_ids(); !ids.empty()) {
      if (!draft.prompts.empty()) return FieldError("token_ids", "cannot go with text or a chat");
      draft.prompts.emplace_back(std::vector<TokenId>(ids.begin(), ids.end()));
    }
    draft.request_id = std::move(*request.mutable_request_id());
    draft.cache_salt = std::move(*request.mutable_cache_salt());
    draft.model_identity = std::move(*request.mutable_model_identity());
  }
  if (draft.prompts.empty()) return FieldError("prompt", "is required");
  if (request.has_add_special_tokens()) draft.add_special_tokens = request.add_special_tokens();
  return draft;
}

SamplingDraft ToSamplingDraft(v1::SamplingParams& message) {
  SamplingDraft draft;
  if (message.has_max_tokens()) draft.max_tokens = message.max_tokens();
  if (message.has_min_tokens()) draft.min_tokens = message.min_tokens();
  if (message.has_n()) draft.n = message.n();
  if (message.has_temperature()) draft.temperature = message.temperature();
  if (message.has_top_p()) draft.top_p = message.top_p();
  if (message.has_top_k()) draft.top_k = message.top_k();
  if (message.has_min_p()) draft.min_p = message.min_p();
  if (message.has_seed()) draft.seed = message.seed();
  if (message.has_repetition_penalty()) draft.repetition_penalty = message.repetition_penalty();
  if (message.has_presence_penalty()) draft.presence_penalty = message.presence_penalty();
  if (message.has_frequency_penalty()) draft.frequency_penalty = message.frequency_penalty();
  if (message.has_logprobs()) draft.logprobs = message.logprobs();
  if (message.has_skip_special_tokens()) draft.skip_special_tokens = message.skip_special_tokens();
  draft.ignore_eos = message.ignore_eos();
  draft.include_stop_str_in_output = message.include_stop_str_in_output();
  for (std::string& stop : *message.mutable_stop()) draft.stop.push_back(std::move(stop));
  draft.stop_token_ids.assign(message.stop_token_ids().begin(), message.stop_token_ids().end());
  for (const auto& [token, bias] : message.logit_bias()) draft.logit_bias.emplace_back(token, bias);
  return draft;
}

absl::StatusOr<Constraint> ToConstraint(v1::Constraint& message) {
  using Kind = Constraint::Kind;
  switch (message.kind_case()) {
    case v1::Constraint::kJsonObject:
      if (!message.json_object()) return FieldError("constraint.json_object", "must be true");
      return Constraint{.kind = Kind::kJsonObject, .field = "constraint.json_object"};
    case v1::Constraint::kJsonSchema:
      return Constraint{.kind = Kind::kJsonSchema,
                        .field = "constraint.json_schema",
                        .text = std::move(*message.mutable_json_schema())};
    case v1::Constraint::kRegex:
      return Constraint{.kind = Kind::kRegex,
                        .field = "constraint.regex",
                        .text = std::move(*message.mutable_regex())};
    case v1::Constraint::kGrammar:
      return Constraint{.kind = Kind::kEbnf,
                        .field = "constraint.grammar",
                        .text = std::move(*message.mutable_grammar())};
    case v1::Constraint::kChoices: {
      auto& values = *message.mutable_choices()->mutable_values();
      return Constraint{
          .kind = Kind::kChoice,
          .field = "constraint.choices",
          .choices = {std::move_iterator(values.begin()), std::move_iterator(values.end())}};
    }
    case v1::Constraint::KIND_NOT_SET:
      break;
  }
  // It may be of a kind that a later version has.
  return FieldError("constraint", "needs json_object, json_schema, regex, choices or grammar");
}

}  // namespace

absl::StatusOr<RequestDraft> DecodeGenerateRequest(std::string_view bytes) {
  v1::GenerateRequest request;
  ASSIGN_OR_RETURN(RequestDraft draft, StartDraft(bytes, request));
  draft.sampling = ToSamplingDraft(*request.mutable_sampling());
  if (request.sampling().has_thinking_token_budget()) {
    draft.thinking_token_budget = request.sampling().thinking_token_budget();
  }
  if (request.has_constraint()) {
    ASSIGN_OR_RETURN(draft.constraint, ToConstraint(*request.mutable_constraint()));
  }
  if (request.has_prompt_logprobs()) {
    draft.prompt_logprobs = {.start = request.prompt_logprobs().start(),
                             .top = request.prompt_logprobs().top()};
  }
  return draft;
}

absl::StatusOr<RequestDraft> DecodeCompleteRequest(std::string_view bytes) {
  ASSIGN_OR_RETURN(RequestDraft draft, DecodeGenerateRequest(bytes));
  draft.stream = false;
  return draft;
}

absl::StatusOr<RequestDraft> DecodeScoreRequest(std::string_view bytes) {
  v1::ScoreRequest request;
  ASSIGN_OR_RETURN(RequestDraft draft, StartDraft(bytes, request));
  draft.sampling.max_tokens = 0;
  draft.prompt_logprobs = {.start = request.start(), .top = request.top()};
  draft.stream = false;
  draft.field_names = {{"prompt_logprobs.start", "start"}, {"prompt_logprobs.top", "top"}};
  return draft;
}

absl::StatusOr<RequestDraft> DecodeTokenizeRequest(std::string_view bytes) {
  v1::TokenizeRequest request;
  return StartDraft(bytes, request);
}

}  // namespace cistern::grpc_api
