#include "scheduler/dialects/openai/request.h"

#include <string>

#include "common/field_error.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/typed_objects.h"

namespace cistern::openai {
namespace {

void ReadStreaming(Fields& fields, RequestDraft& draft, ReplyOptions& options) {
  draft.stream = false;
  fields.Read("stream", draft.stream);
  ReadObject(fields, "stream_options", [&](Fields& inner) {
    inner.Read("include_usage", options.include_usage);
    inner.Read("continuous_usage_stats", options.continuous_usage);
    inner.Ignore({"include_obfuscation"});
    return absl::OkStatus();
  });
}

}  // namespace

void ReadSharedFields(Fields& fields, std::string_view model_name, RequestDraft& draft,
                      ReplyOptions& options) {
  ReadModel(fields, model_name);
  ReadStreaming(fields, draft, options);
  ReadSampling(fields, draft.sampling);
  ReadVllmFields(fields, draft);
  fields.Read("max_tokens", draft.sampling.max_tokens);
  fields.Read("return_token_ids", options.return_token_ids);
  fields.Read("return_tokens_as_token_ids", options.tokens_as_ids);

  std::optional<int64_t> max_completion_tokens;
  fields.Read("max_completion_tokens", max_completion_tokens);
  if (max_completion_tokens) {
    draft.sampling.max_tokens = max_completion_tokens;
    draft.field_names.emplace_back("max_tokens", "max_completion_tokens");
  }

  fields.Read("prompt_logprobs", options.prompt_logprobs);
  if (options.prompt_logprobs) {
    draft.prompt_logprobs = PromptLogprobsDraft{.top = *options.prompt_logprobs};
    draft.field_names.emplace_back("prompt_logprobs.top", "prompt_logprobs");
    if (draft.stream) fields.Update(FieldError("prompt_logprobs", "cannot be streamed"));
  }

  const std::string num_choices = std::to_string(draft.sampling.n.value_or(1));
  fields.Refuse({"best_of"}, {num_choices});
  fields.Refuse({"use_beam_search", "early_stopping"}, {"false"});
  fields.Refuse({"length_penalty"}, {"1"});
  fields.Refuse({"bad_words", "logits_processors"}, {"[]"});
  ReadOtherServersFields(fields);
}

}  // namespace cistern::openai
