#include "scheduler/dialects/common_fields.h"

#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/constraint_fields.h"
#include "scheduler/engine/request/validator.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

absl::StatusOr<Prompt> ToPrompt(JsonValue value, std::string_view field) {
  if (value.is(Type::kString)) return Prompt(value.AsString());
  if (!value.is(Type::kArray)) return WrongType(value, field, "a string or a list of token ids");
  ASSIGN_OR_RETURN(std::vector<TokenId> tokens, ToTokenIds(value, field));
  return Prompt(std::move(tokens));
}

// Accepts samplers that Cistern lacks, mostly llama.cpp's, only at the value that turns each off.
void ReadOtherSamplers(Fields& fields, SamplingDraft& sampling) {
  // This turns off the model's own default too.
  if (fields.AllowNeutral({"repeat_penalty"}, {"1"}) && !sampling.repetition_penalty) {
    sampling.repetition_penalty = 1;
  }
  fields.AllowNeutral({"typical_p", "typical", "tfs_z", "tfs", "num_beams"}, {"1"});
  fields.AllowNeutral({"top_a", "mirostat", "mirostat_mode", "dynatemp_range", "xtc_probability",
                       "dry_multiplier", "smoothing_factor", "epsilon_cutoff", "eta_cutoff",
                       "penalty_alpha", "no_repeat_ngram_size", "min_keep", "n_probs"},
                      {"0"});
  fields.AllowNeutral({"top_n_sigma"}, {"-1", "0"});
  fields.AllowNeutral({"n_predict", "num_predict"}, {"-1"});
  // These only tune one of the above.
  fields.Ignore({"repeat_last_n", "penalize_nl", "mirostat_tau", "mirostat_eta",
                 "dynatemp_exponent", "xtc_threshold", "dry_base", "dry_allowed_length",
                 "dry_penalty_last_n", "dry_sequence_breakers"});
}

}  // namespace

void ReadModel(Fields& fields, std::string_view served_name) {
  std::string name;
  fields.Read("model", name);
  if (!name.empty() && name != served_name) fields.Update(UnknownModel(served_name));
}

absl::Status UnknownModel(std::string_view served_name) {
  return absl::NotFoundError(fmt::format("model: not found; this server has {}", served_name));
}

void ReadSampling(Fields& fields, SamplingDraft& sampling) {
  fields.Read("n", sampling.n);
  fields.Read("temperature", sampling.temperature);
  fields.Read("top_p", sampling.top_p);
  fields.Read("top_k", sampling.top_k);
  fields.Read("min_p", sampling.min_p);
  fields.Read("seed", sampling.seed);
  fields.Read("repetition_penalty", sampling.repetition_penalty);
  fields.Read("presence_penalty", sampling.presence_penalty);
  fields.Read("frequency_penalty", sampling.frequency_penalty);
  fields.Read("logit_bias", sampling.logit_bias);
  fields.Read("stop", sampling.stop);
  fields.Read("stop_token_ids", sampling.stop_token_ids);
  fields.Read("ignore_eos", sampling.ignore_eos);
  fields.Read("skip_special_tokens", sampling.skip_special_tokens);
  // It has no effect in vLLM or SGLang either, on a model that has a tokenizer.json.
  fields.Ignore({"spaces_between_special_tokens"});
  ReadOtherSamplers(fields, sampling);
}

void ReadVllmFields(Fields& fields, RequestDraft& draft) {
  fields.Read("min_tokens", draft.sampling.min_tokens);
  fields.Read("include_stop_str_in_output", draft.sampling.include_stop_str_in_output);
  fields.Read("add_special_tokens", draft.add_special_tokens);
  fields.Read("request_id", draft.request_id);
  fields.Read("cache_salt", draft.cache_salt);
  fields.AllowNeutral({"thinking_token_budget"}, {"-1"});  // No limit.
  fields.Read("thinking_token_budget", draft.thinking_token_budget);
  ReadConstraintFields(fields, draft.constraint);
}

void ReadListedReplyFields(Fields& fields, RequestDraft& draft) {
  draft.stream = false;
  fields.Read("stream", draft.stream);
  fields.Refuse({"n"}, {"1"});
  fields.Refuse({"include_reasoning", "separate_reasoning"}, {"true"});
  fields.Refuse({"reasoning_format"}, {R"("auto")"});
  ReadSampling(fields, draft.sampling);
  ReadVllmFields(fields, draft);
}

void ReadOtherServersFields(Fields& fields) {
  // Labels, and hints about caching, scheduling and routing.
  fields.Ignore({"user",
                 "metadata",
                 "store",
                 "service_tier",
                 "safety_identifier",
                 "priority",
                 "prompt_cache_key",
                 "prompt_cache_options",
                 "prompt_cache_retention",
                 "cache_prompt",
                 "cache_control",
                 "id_slot",
                 "slot_id",
                 "n_keep",
                 "keep_alive",
                 "ttl",
                 "stream_interval",
                 "timings_per_token",
                 "return_progress",
                 "session_id",
                 "chat_id",
                 "conversation_id",
                 "provider",
                 "usage"});
  // How reasoning is presented. A route whose replies have any has read these already.
  fields.Ignore(
      {"include_reasoning", "separate_reasoning", "stream_reasoning", "reasoning_format"});
  fields.AllowNeutral({"no_stop_trim", "return_hidden_states", "safe_prompt"}, {"false"});
  fields.AllowNeutral({"extra_body", "extra_headers", "options", "vllm_xargs",
                       "mm_processor_kwargs", "transforms", "plugins"},
                      {"{}", "[]"});
  fields.Refuse(
      {"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
       "json_schema", "allowed_token_ids", "lora_path", "chat_template"},
      {"null"});
  fields.Refuse({"grammar", "regex", "ebnf"}, {R"("")"});
}

absl::StatusOr<std::vector<TokenId>> ToTokenIds(JsonValue list, std::string_view field) {
  if (!list.is(Type::kArray)) return WrongType(list, field, "a list of token ids");
  if (std::optional<std::vector<TokenId>> ids = list.AsIds()) return *std::move(ids);
  std::vector<TokenId> tokens;
  tokens.reserve(list.CountItems());
  for (const JsonValue item : list) {
    int64_t id = 0;
    RETURN_IF_ERROR(Convert(item, field, id));
    if (!std::in_range<TokenId>(id)) return InvalidField(field, "{} is not a token id", id);
    tokens.push_back(static_cast<TokenId>(id));
  }
  return tokens;
}

bool IsBatch(JsonValue prompts) {
  if (!prompts.is(Type::kArray)) return false;
  const JsonValue::Iterator first = prompts.begin();
  return first != JsonValue::end() && !(*first).is(Type::kNumber);
}

absl::StatusOr<std::vector<Prompt>> ToPrompts(JsonValue value, std::string_view field) {
  if (value.is(Type::kNull)) return FieldError(field, "is required");
  std::vector<Prompt> prompts;
  if (!IsBatch(value)) {
    ASSIGN_OR_RETURN(prompts.emplace_back(), ToPrompt(value, field));
    return prompts;
  }
  const size_t count = value.CountItems();
  if (count > kMaxSequencesPerRequest) {
    return InvalidField(field, "has {} prompts; the most is {}", count, kMaxSequencesPerRequest);
  }
  prompts.reserve(count);
  for (const JsonValue item : value) {
    ASSIGN_OR_RETURN(prompts.emplace_back(), ToPrompt(item, field));
  }
  return prompts;
}

}  // namespace cistern
