#include "scheduler/api/grpc/request_codec.h"

#include <string>
#include <utility>
#include <vector>

#include "cistern/v1/inference.pb.h"
#include "common/field_error.h"
#include "common/utf8.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/grpc/parse_message.h"
#include "scheduler/text/chat/template_values.h"

namespace cistern::grpc_api {
namespace {

absl::StatusOr<jinja::Dict> ToTemplateKwargs(std::string_view text) {
  constexpr std::string_view kField = "chat.chat_template_kwargs";
  if (text.empty()) return jinja::Dict();
  if (std::ssize(text) > kMaxTemplateKwargsBytes) {
    return InvalidField(kField, "is longer than {} bytes", kMaxTemplateKwargsBytes);
  }
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  // One level more than a value may have, for the object that holds the values.
  const absl::StatusOr<JsonValue> json = JsonValue::Parse(text, jinja::kMaxValueDepth + 1);
  if (IsJsonTooDeep(json.status())) {
    return InvalidField(kField, "is nested more than {} deep", jinja::kMaxValueDepth);
  }
  if (!json.ok() || !json->is(JsonValue::Type::kObject)) {
    return FieldError(kField, "is not a JSON object");
  }
  return TemplateValueReader(std::ssize(text), kField).ToDict(*json);
}

absl::StatusOr<Chat> ToChat(v1::Chat& message) {
  Chat chat;
  chat.messages.reserve(message.messages_size());
  for (v1::ChatMessage& turn : *message.mutable_messages()) {
    chat.messages.push_back(
        {.role = std::move(*turn.mutable_role()), .content = std::move(*turn.mutable_content())});
  }
  ASSIGN_OR_RETURN(chat.template_kwargs, ToTemplateKwargs(message.chat_template_kwargs()));
  chat.continue_final_message = message.continue_final_message();
  if (message.has_add_generation_prompt()) {
    chat.add_generation_prompt = message.add_generation_prompt();
  }
  return chat;
}

// Parses `request`, and moves into a draft what every kind of request has.
template <typename Request>
absl::StatusOr<RequestDraft> StartDraft(std::string_view bytes, Request& request) {
  RETURN_IF_ERROR(ParseMessage(bytes, request));
  RequestDraft draft;
  if (request.has_text()) draft.prompts.emplace_back(std::move(*request.mutable_text()));
  if (request.has_chat()) {
    ASSIGN_OR_RETURN(draft.prompts.emplace_back(), ToChat(*request.mutable_chat()));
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

}  // namespace

absl::StatusOr<RequestDraft> DecodeGenerateRequest(std::string_view bytes) {
  v1::GenerateRequest request;
  ASSIGN_OR_RETURN(RequestDraft draft, StartDraft(bytes, request));
  draft.sampling = ToSamplingDraft(*request.mutable_sampling());
  if (request.has_prompt_logprobs()) {
    draft.prompt_logprobs = {.start = request.prompt_logprobs().start(),
                             .top = request.prompt_logprobs().top()};
  }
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
