#include "scheduler/dialects/sglang/generate.h"

#include <utility>
#include <variant>

#include "common/field_error.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/constraint_fields.h"
#include "scheduler/dialects/fields.h"
#include "scheduler/dialects/sglang/reply.h"

namespace cistern::sglang {
namespace {

constexpr int64_t kDefaultMaxNewTokens = 128;

absl::Status ReadSamplingParams(Fields& body, RequestDraft& draft) {
  SamplingDraft& sampling = draft.sampling;
  const JsonValue object = body.Take("sampling_params");
  sampling.max_tokens = kDefaultMaxNewTokens;
  if (object.is(JsonValue::Type::kNull)) return absl::OkStatus();
  Fields fields = body.Inner(object, "sampling_params");
  ReadSampling(fields, sampling);
  fields.Read("max_new_tokens", sampling.max_tokens);
  fields.Read("min_new_tokens", sampling.min_tokens);
  fields.Read("sampling_seed", sampling.seed);
  fields.Read("no_stop_trim", sampling.include_stop_str_in_output);
  ReadConstraintFields(fields, draft.constraint);
  ReadOtherServersFields(fields);
  return fields.Finish();
}

void ReadLogprobs(Fields& fields, RequestDraft& draft, ReplyOptions& options) {
  bool wanted = false;
  int64_t start = -1;  // -1 asks for none of the prompt's logprobs.
  int64_t top = 0;
  fields.Read("return_logprob", wanted);
  fields.Read("logprob_start_len", start);
  fields.Read("top_logprobs_num", top);
  fields.Read("return_text_in_logprobs", options.text_in_logprobs);
  if (!wanted) return;
  draft.sampling.logprobs = top;
  if (start == -1) return;
  // SGLang lists the token at `logprob_start_len`, but scores only those after it.
  options.first_listed = start;
  draft.prompt_logprobs = PromptLogprobsDraft{.start = start, .top = top, .skip_start = true};
}

absl::Status ReadPrompts(JsonValue text, JsonValue input_ids, RequestDraft& draft,
                         ReplyOptions& options) {
  const bool is_text = !text.is(JsonValue::Type::kNull);
  if (is_text != input_ids.is(JsonValue::Type::kNull)) {
    return FieldError("text", "give either this or input_ids");
  }
  const JsonValue value = is_text ? text : input_ids;
  const std::string_view field = is_text ? "text" : "input_ids";
  ASSIGN_OR_RETURN(draft.prompts, ToPrompts(value, field));
  for (const Prompt& prompt : draft.prompts) {
    if (std::holds_alternative<std::string>(prompt) == is_text) continue;
    return InvalidField(field, "must hold {}", is_text ? "strings" : "token ids");
  }
  options.batch = IsBatch(value) || draft.sampling.n.value_or(1) > 1;
  draft.field_names.emplace_back("prompt", field);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ParsedRequest> ParseGenerate(JsonValue body, std::string_view model_name,
                                            bool ignore_unknown) {
  RequestDraft draft;
  ReplyOptions options;
  draft.field_names = {{"max_tokens", "max_new_tokens"},
                       {"min_tokens", "min_new_tokens"},
                       {"logprobs", "top_logprobs_num"},
                       {"prompt_logprobs.top", "top_logprobs_num"},
                       {"prompt_logprobs.start", "logprob_start_len"},
                       {"request_id", "rid"}};
  draft.stream = false;

  Fields fields(body, "", ignore_unknown);
  ReadModel(fields, model_name);
  fields.Update(ReadSamplingParams(fields, draft));
  ReadLogprobs(fields, draft, options);
  fields.Read("stream", draft.stream);
  fields.Read("rid", draft.request_id);
  fields.Read("cache_salt", draft.cache_salt);
  fields.Refuse({"return_hidden_states", "return_routed_experts"}, {"false"});
  fields.Refuse({"image_data", "video_data", "audio_data", "token_ids_logprob"}, {"[]"});
  fields.Ignore({"log_metrics"});
  ReadOtherServersFields(fields);
  const JsonValue text = fields.Take("text");
  const JsonValue input_ids = fields.Take("input_ids");
  RETURN_IF_ERROR(fields.Finish());
  RETURN_IF_ERROR(ReadPrompts(text, input_ids, draft, options));
  return ParsedRequest{std::move(draft), MakeWriter(options)};
}

}  // namespace cistern::sglang
