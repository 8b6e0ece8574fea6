#include "scheduler/engine/request/validator.h"

#include <absl/random/random.h>
#include <openssl/sha.h>

#include <algorithm>
#include <utility>

#include "common/field_error.h"
#include "common/utf8.h"
#include "scheduler/engine/request/reply_check.h"
#include "scheduler/engine/request/sampling_check.h"
#include "scheduler/text/chat/chat_encoder.h"
#include "scheduler/text/reply/reply_format.h"

namespace cistern {
namespace {

// A template may add this much to the text that a client sent.
constexpr int64_t kTemplateTextBytes = 64 * kKiB;

// Over all of a request's prompts, so that its tokens take no more memory than its body could.
int64_t MaxTokensPerRequest(int64_t max_request_bytes) {
  return max_request_bytes / int64_t{sizeof(TokenId)};
}

std::string_view FieldNameOf(const Prompt& prompt) {
  return std::holds_alternative<Chat>(prompt) ? "messages" : "prompt";
}

void AddEndsOfTurn(const ServedModel& model, const ToolUse& tool_use, SamplingDraft& draft) {
  if (draft.ignore_eos) return;
  if (model.end_of_turn) draft.stop_token_ids.push_back(*model.end_of_turn);
  if (!tool_use.allows_calls() || model.reply_format == nullptr) return;
  const std::optional<TokenId> end_of_calls = model.reply_format->end_of_calls();
  if (end_of_calls && *end_of_calls < model.vocab_size)
    draft.stop_token_ids.push_back(*end_of_calls);
}

absl::StatusOr<TextOptions> CheckTextOptions(SamplingDraft& draft, int min_tokens) {
  RETURN_IF_ERROR(CheckStopStrings(draft.stop));
  return TextOptions{.stop = std::move(draft.stop),
                     .include_stop = draft.include_stop_str_in_output,
                     .skip_special_tokens = draft.skip_special_tokens,
                     .min_tokens = min_tokens};
}

absl::StatusOr<int> CheckMaxTokens(const SamplingDraft& draft, std::optional<int> model_default,
                                   int num_prompt_tokens, const Capacity& capacity) {
  const int num_left = capacity.max_model_len - num_prompt_tokens;
  int64_t max_tokens =
      draft.max_tokens.value_or(std::max(1, std::min(num_left, model_default.value_or(num_left))));
  if (draft.clamp_max_tokens) max_tokens = std::min<int64_t>(max_tokens, std::max(1, num_left));
  if (max_tokens < 0) {
    return InvalidField("max_tokens", "must not be negative. Leave it out for the default");
  }
  if (!capacity.Fits(num_prompt_tokens, max_tokens)) {
    return ContextError(
        "max_tokens", capacity.max_model_len,
        fmt::format("the prompt's {} tokens and {} more exceed it", num_prompt_tokens, max_tokens));
  }
  if (draft.min_tokens > max_tokens) {
    return InvalidField("min_tokens", "must not be over max_tokens, which is {}", max_tokens);
  }
  return static_cast<int>(max_tokens);
}

absl::StatusOr<Scoring> CheckScoring(const PromptLogprobsDraft& draft, int num_prompt_tokens,
                                     int vocab_size) {
  ASSIGN_OR_RETURN(const int start,
                   CheckInteger("prompt_logprobs.start", draft.start, 0, num_prompt_tokens));
  ASSIGN_OR_RETURN(const int num_top, CheckNumTop("prompt_logprobs.top", draft.top, vocab_size));
  const int first = draft.skip_start ? std::min(start + 1, num_prompt_tokens) : start;
  return Scoring{.start = std::max(first, 1), .num_top = num_top};
}

// The key's number ends at the first colon, so no salt can imitate another key.
Tenant TenantOf(KeyId key, std::string_view salt) {
  const std::string name = fmt::format("{}:{}", static_cast<uint64_t>(key), salt);
  Tenant tenant;
  SHA256(reinterpret_cast<const unsigned char*>(name.data()), name.size(), tenant.data());
  return tenant;
}

}  // namespace

absl::Status CheckStopStrings(const std::vector<std::string>& stops) {
  if (std::cmp_greater(stops.size(), kMaxStopStrings)) {
    return InvalidField("stop", "has more than {} strings", kMaxStopStrings);
  }
  for (const std::string& stop : stops) {
    if (stop.empty()) return FieldError("stop", "has an empty string. Leave that out");
    RETURN_IF_ERROR(CheckText("stop", stop, kMaxStopStringBytes));
  }
  return absl::OkStatus();
}

Validator::Validator(const ServedModel& model, const Capacity& capacity,
                     const ServingLimits& limits)
    : model_(model),
      capacity_(capacity),
      max_request_bytes_(limits.max_request_bytes),
      max_body_bytes_(max_request_bytes_),
      has_grammar_process_(limits.grammar_process_bytes > 0) {}

Validator Validator::ForBody(int64_t body_bytes) const {
  Validator validator = *this;
  if (body_bytes <= kSmallBodyBytes) validator.max_body_bytes_ = kSmallBodyBytes;
  return validator;
}

int64_t Validator::WorkingBytes(int64_t body_bytes, int64_t draft_bytes) {
  const int64_t text_bytes = body_bytes + kTemplateTextBytes;
  // While text is encoded, only the draft's prompts, schemas and constraint remain. They are
  // text, or ids that take up to twice the bytes that they took in the body. The resulting tokens
  // can take as many bytes as the body, and are copied once as they grow.
  const int64_t encoding_bytes = 2 * text_bytes + EncodeWorkingBytes(text_bytes) + 2 * body_bytes;
  return std::max(draft_bytes + ChatTemplate::WorkingBytes(text_bytes), encoding_bytes);
}

absl::StatusOr<ValidRequest> Validator::Validate(RequestDraft draft) const {
  ASSIGN_OR_RETURN(const int num_choices,
                   CheckInteger("n", draft.sampling.n.value_or(1), 1, kMaxChoicesPerPrompt));
  if (draft.prompts.empty()) return FieldError("prompt", "is missing");
  if (std::ssize(draft.prompts) * num_choices > kMaxSequencesPerRequest) {
    return InvalidField("prompt", "{} prompts of {} choices each are more than {} in all",
                        draft.prompts.size(), num_choices, kMaxSequencesPerRequest);
  }
  RETURN_IF_ERROR(CheckText("request_id", draft.request_id, kMaxLabelBytes));
  RETURN_IF_ERROR(CheckText("cache_salt", draft.cache_salt, kMaxLabelBytes));
  ASSIGN_OR_RETURN(ReplyWishes wishes, TakeReplyWishes(draft, model_));
  if (std::holds_alternative<Chat>(draft.prompts.front())) {
    AddEndsOfTurn(model_, wishes.tool_use, draft.sampling);
  }
  ASSIGN_OR_RETURN(SamplingParams params, CheckSampling(draft.sampling, model_));
  ASSIGN_OR_RETURN(TextOptions text_options, CheckTextOptions(draft.sampling, params.min_tokens));
  draft.sampling.stop_token_ids = std::vector<int64_t>();  // Frees it: it can be long.

  const auto sampling = std::make_shared<const SamplingParams>(std::move(params));
  const Tenant tenant = TenantOf(draft.key, draft.cache_salt);
  absl::BitGen random;
  int64_t num_tokens = 0;

  ValidRequest request;
  request.tasks_.reserve(draft.prompts.size());
  for (Prompt& prompt : draft.prompts) {
    ASSIGN_OR_RETURN(Task task, MakeTask(std::move(prompt), draft));
    num_tokens += std::ssize(task.prompt);
    if (num_tokens > MaxTokensPerRequest(max_request_bytes_)) {
      return absl::OutOfRangeError(fmt::format("the prompts have more than {} tokens in all",
                                               MaxTokensPerRequest(max_request_bytes_)));
    }
    task.sampling = sampling;
    task.seed = draft.sampling.seed.value_or(random());
    task.num_choices = num_choices;
    task.tenant = tenant;
    request.tasks_.push_back(std::move(task));
  }
  RETURN_IF_ERROR(AddReplyPlan(std::move(wishes), draft.sampling.ignore_eos, request));
  request.id_ = draft.request_id.empty() ? fmt::format("{:016x}{:016x}", random(), random())
                                         : std::move(draft.request_id);
  request.key_ = draft.key;
  request.vocab_size_ = model_.vocab_size;
  request.text_rules_ = std::make_unique<TextRules>(*model_.tokenizer, std::move(text_options));
  request.wants_logprobs_ = draft.sampling.logprobs.has_value();
  request.stream_ = draft.stream;
  return request;
}

absl::Status Validator::AddReplyPlan(ReplyWishes wishes, bool ignore_eos,
                                     ValidRequest& request) const {
  const Task& first = request.tasks_.front();
  wishes.prompt = first.prompt;
  // The plan takes the memory that encoding the prompt has given back.
  const int64_t free_bytes = EncodeWorkingBytes(max_body_bytes_ + kTemplateTextBytes);
  if (PlanReplyBytes(wishes) > free_bytes) {
    return absl::OutOfRangeError(fmt::format(
        "the grammar of the tools and choices could take more than {} bytes to build", free_bytes));
  }
  request.has_constraint_ = wishes.constraint.has_value();
  ASSIGN_OR_RETURN(ReplyPlan plan, PlanReply(std::move(wishes)));
  RETURN_IF_ERROR(
      CheckGrammarCanRun(plan, {model_, request.sampling(), ignore_eos, has_grammar_process_}));
  request.reply_rules_ = std::move(plan.rules);
  if (first.max_tokens > 0) request.grammar_ = std::move(plan.grammar);
  for (Task& task : request.tasks_) task.constrained = request.grammar_ != nullptr;
  return absl::OkStatus();
}

absl::StatusOr<Task> Validator::MakeTask(Prompt prompt, const RequestDraft& draft) const {
  const std::string_view field = FieldNameOf(prompt);
  absl::StatusOr<std::vector<TokenId>> tokens =
      TokensOf(std::move(prompt), draft.add_special_tokens, capacity_.max_model_len);
  if (absl::IsOutOfRange(tokens.status())) {
    return ContextError(field, capacity_.max_model_len, MessageOf(tokens.status()));
  }
  Task task;
  ASSIGN_OR_RETURN(task.prompt, std::move(tokens));
  if (task.prompt.empty()) return FieldError(field, "is empty");
  task.prompt.shrink_to_fit();

  const int num_tokens = static_cast<int>(task.prompt.size());
  ASSIGN_OR_RETURN(task.max_tokens, CheckMaxTokens(draft.sampling, model_.default_max_tokens,
                                                   num_tokens, capacity_));
  if (draft.prompt_logprobs) {
    ASSIGN_OR_RETURN(task.scoring,
                     CheckScoring(*draft.prompt_logprobs, num_tokens, model_.vocab_size));
  }
  return task;
}

absl::StatusOr<std::vector<TokenId>> Validator::Tokenize(
    Prompt prompt, std::optional<bool> add_special_tokens) const {
  if (const Chat* chat = std::get_if<Chat>(&prompt)) RETURN_IF_ERROR(CheckToolUse(chat->tool_use));
  return TokensOf(std::move(prompt), add_special_tokens, MaxTokensPerRequest(max_request_bytes_));
}

// OUT_OF_RANGE if the prompt is too long in any way.
absl::StatusOr<std::vector<TokenId>> Validator::TokensOf(Prompt prompt,
                                                         std::optional<bool> add_special,
                                                         int64_t max_tokens) const {
  const std::string_view field = FieldNameOf(prompt);
  absl::StatusOr<std::vector<TokenId>> tokens;
  if (auto* given = std::get_if<std::vector<TokenId>>(&prompt)) {
    if (std::ssize(*given) > max_tokens) {
      return absl::OutOfRangeError(fmt::format("the prompt has {} tokens", given->size()));
    }
    tokens = std::move(*given);
  } else if (const auto* text = std::get_if<std::string>(&prompt)) {
    tokens = model_.tokenizer->Encode(
        *text, {.add_special_tokens = add_special.value_or(true), .max_tokens = max_tokens});
  } else {
    tokens =
        TokensOfChat(std::get<Chat>(std::move(prompt)), add_special.value_or(false), max_tokens);
  }
  if (absl::IsInvalidArgument(tokens.status()) && FieldOf(tokens.status()).empty()) {
    return FieldError(field, MessageOf(tokens.status()));
  }
  RETURN_IF_ERROR(tokens.status());
  for (const TokenId token : *tokens) RETURN_IF_ERROR(CheckToken(field, token, model_.vocab_size));
  return tokens;
}

absl::StatusOr<std::vector<TokenId>> Validator::TokensOfChat(Chat chat, bool add_special,
                                                             int64_t max_tokens) const {
  if (model_.chat_encoder == nullptr) {
    return Invalid("the model has no chat template: start the server with --chat-template");
  }
  if (chat.messages.empty()) return Invalid("is empty");
  return model_.chat_encoder->Encode(std::move(chat),
                                     {.add_special_tokens = add_special,
                                      .max_bytes = max_body_bytes_ + kTemplateTextBytes,
                                      .max_tokens = max_tokens,
                                      .effort_is_optional = model_.ignore_unknown_fields});
}

absl::StatusOr<std::string> Validator::Detokenize(std::span<const TokenId> tokens,
                                                  bool skip_special_tokens,
                                                  int64_t max_bytes) const {
  // The size is checked first, because a few ids can decode to a great deal of text.
  int64_t num_bytes = 0;
  for (const TokenId token : tokens) {
    RETURN_IF_ERROR(CheckToken("tokens", token, model_.vocab_size));
    num_bytes += std::ssize(ToValidUtf8(model_.tokenizer->TokenBytes(token)));
  }
  if (num_bytes > max_bytes) {
    return absl::OutOfRangeError(fmt::format("the text could be longer than {} bytes", max_bytes));
  }
  const TextRules rules(*model_.tokenizer, {.skip_special_tokens = skip_special_tokens});
  TextStream stream(rules);
  std::string text;
  text.reserve(num_bytes);
  for (const TokenId token : tokens) stream.Append(token, text);
  stream.Flush(text);
  if (model_.tokenizer->strips_leading_space() && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

}  // namespace cistern
