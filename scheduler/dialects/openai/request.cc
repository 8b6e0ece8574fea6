#include <algorithm>
#include <variant>

#include "common/field_error.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/fields.h"
#include "scheduler/dialects/generation_request.h"

namespace cistern {
namespace {

constexpr int64_t kDefaultCompletionTokens = 16;

void ReadStreaming(Fields& fields, GenerationRequest& request) {
  request.draft.stream = false;
  fields.Read("stream", request.draft.stream);
  const JsonValue object = fields.Take("stream_options");
  if (object.is(JsonValue::Type::kNull)) return;
  Fields options = fields.Inner(object, "stream_options");
  options.Read("include_usage", request.format.include_usage);
  options.Read("continuous_usage_stats", request.format.continuous_usage);
  options.Ignore({"include_obfuscation"});
  fields.Update(options.Finish());
}

// The fields that completions and chat share.
GenerationRequest ReadShared(Fields& fields, Dialect dialect, std::string_view model_name) {
  GenerationRequest request;
  RequestDraft& draft = request.draft;
  ReplyFormat& format = request.format;
  format.dialect = dialect;

  ReadModel(fields, model_name);
  ReadStreaming(fields, request);
  ReadSampling(fields, draft.sampling);
  fields.Read("max_tokens", draft.sampling.max_tokens);
  fields.Read("min_tokens", draft.sampling.min_tokens);
  fields.Read("include_stop_str_in_output", draft.sampling.include_stop_str_in_output);
  fields.Read("add_special_tokens", draft.add_special_tokens);
  fields.Read("request_id", draft.request_id);
  fields.Read("cache_salt", draft.cache_salt);
  fields.Read("return_token_ids", format.return_token_ids);
  fields.Read("return_tokens_as_token_ids", format.tokens_as_ids);

  std::optional<int64_t> max_completion_tokens;
  fields.Read("max_completion_tokens", max_completion_tokens);
  if (max_completion_tokens) {
    draft.sampling.max_tokens = max_completion_tokens;
    request.field_names.emplace_back("max_tokens", "max_completion_tokens");
  }

  fields.Read("prompt_logprobs", format.prompt_logprobs);
  if (format.prompt_logprobs) {
    draft.prompt_logprobs = PromptLogprobsDraft{.top = *format.prompt_logprobs};
    request.field_names.emplace_back("prompt_logprobs.top", "prompt_logprobs");
    if (draft.stream) fields.Update(FieldError("prompt_logprobs", "cannot be streamed"));
  }

  const std::string num_choices = std::to_string(draft.sampling.n.value_or(1));
  fields.Refuse({"best_of"}, {num_choices});
  fields.Refuse({"response_format"}, {R"({"type":"text"})"});
  fields.Refuse({"use_beam_search", "early_stopping"}, {"false"});
  fields.Refuse({"length_penalty"}, {"1"});
  fields.Refuse({"bad_words", "logits_processors"}, {"[]"});
  ReadOtherServersFields(fields);
  return request;
}

// Has the prompt scored, and keeps its text: decoding its tokens might not give the same bytes.
void PrepareEcho(GenerationRequest& request) {
  RequestDraft& draft = request.draft;
  if (const std::optional<int64_t> top = draft.sampling.logprobs) {
    if (!draft.prompt_logprobs) {
      draft.prompt_logprobs.emplace();
      request.field_names.emplace_back("prompt_logprobs.top", "logprobs");
    }
    // A negative count stays, for the validator to refuse.
    int64_t& prompt_top = draft.prompt_logprobs->top;
    if (prompt_top >= 0) prompt_top = std::max(prompt_top, *top);
  }
  request.format.echo_texts.reserve(draft.prompts.size());
  for (const Prompt& prompt : draft.prompts) {
    std::string& kept = request.format.echo_texts.emplace_back();
    if (const auto* text = std::get_if<std::string>(&prompt)) kept = *text;
    draft.reply_bytes += static_cast<int64_t>(sizeof(std::string) + kept.capacity());
  }
}

}  // namespace

absl::StatusOr<GenerationRequest> ParseCompletion(JsonValue body, std::string_view model_name,
                                                  bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  GenerationRequest request = ReadShared(fields, Dialect::kCompletion, model_name);
  SamplingDraft& sampling = request.draft.sampling;
  if (!sampling.max_tokens) sampling.max_tokens = kDefaultCompletionTokens;
  fields.Read("logprobs", sampling.logprobs);
  fields.Read("echo", request.format.echo);
  fields.Refuse({"suffix"}, {R"("")"});
  const JsonValue prompt = fields.Take("prompt");
  RETURN_IF_ERROR(fields.Finish());

  ASSIGN_OR_RETURN(request.draft.prompts, ToPrompts(prompt, "prompt"));
  if (request.format.echo) PrepareEcho(request);
  return request;
}

absl::StatusOr<GenerationRequest> ParseChatCompletion(JsonValue body, std::string_view model_name,
                                                      bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  GenerationRequest request = ReadShared(fields, Dialect::kChat, model_name);
  request.draft.prompts.emplace_back(
      ReadChat(fields.Take("messages"), fields, static_cast<int64_t>(body.text().size())));

  bool logprobs = false;
  int64_t top_logprobs = 0;
  fields.Read("logprobs", logprobs);
  fields.Read("top_logprobs", top_logprobs);
  if (logprobs) {
    request.draft.sampling.logprobs = top_logprobs;
    request.field_names.emplace_back("logprobs", "top_logprobs");
  } else if (top_logprobs != 0) {
    fields.Update(FieldError("top_logprobs", "needs logprobs to be true"));
  }

  fields.Refuse({"tool_choice", "function_call"}, {R"("none")", R"("auto")"});
  fields.Refuse({"modalities"}, {R"(["text"])"});
  fields.AllowNeutral({"verbosity"}, {R"("medium")"});
  fields.Refuse({"echo"}, {"false"});
  fields.Ignore({"parallel_tool_calls", "prediction"});
  RETURN_IF_ERROR(fields.Finish());
  return request;
}

}  // namespace cistern
