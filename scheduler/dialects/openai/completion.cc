#include "scheduler/dialects/openai/completion.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/utf8.h"
#include "scheduler/dialects/choice_text.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/openai/reply.h"
#include "scheduler/dialects/openai/request.h"

namespace cistern::openai {
namespace {

constexpr int64_t kDefaultMaxTokens = 16;

// Adds a prompt to the open string: as it was sent, or from its tokens if `sent` is empty.
ReplyCoroutine AddPromptText(const ReplyContext& reply, int choice, std::string_view sent) {
  if (!sent.empty()) {
    co_yield AddToLongString(reply.json, sent);
    co_return;
  }
  Utf8Stream utf8;
  std::string text;
  for (const TokenId token : reply.request().TaskOf(choice).prompt) {
    if (reply.json.full()) co_yield Progress::kMore;
    utf8.Append(reply.model.tokenizer->TokenBytes(token), text);
    reply.json.AddToString(text);
    text.clear();
  }
  utf8.Flush(text);
  reply.json.AddToString(text);
}

class CompletionWriter final : public Writer {
 public:
  CompletionWriter(const ReplyOptions& options, std::vector<std::string> echoed_prompts)
      : Writer({"cmpl-", "text_completion", "text_completion"}, options),
        echoed_prompts_(std::move(echoed_prompts)) {}

  int64_t HeldBytes(const ValidRequest& request) const override {
    int64_t bytes = Writer::HeldBytes(request);
    for (const std::string& text : echoed_prompts_) {
      bytes += static_cast<int64_t>(sizeof(std::string) + text.capacity());
    }
    return bytes;
  }

 private:
  ReplyCoroutine WriteChoice(const ReplyContext& reply, int choice, const ChoiceOutput& output,
                             ChoiceProgress& progress) override {
    JsonWriter& json = reply.json;
    json.BeginObject().Key("index").Int(choice).Key("text").BeginString();
    std::optional<std::string_view> echo;
    if (!progress.begun && !echoed_prompts_.empty()) {
      echo = echoed_prompts_[reply.request().PromptOf(choice)];
      co_yield AddPromptText(reply, choice, *echo);
    }
    std::optional<FinishEvent> finish;
    co_yield AddChoiceText(json, reply.generation.reader(choice), output, finish);
    json.EndString().Key("logprobs");
    if (reply.request().wants_logprobs()) {
      co_yield WriteCompletionLogprobs(reply, options(), choice, echo, output, progress.cursor);
    } else {
      json.Null();
    }
    if (!progress.begun) co_yield WritePromptFields(reply, choice);
    co_yield EndChoice(reply, output, finish);
  }

  std::vector<std::string> echoed_prompts_;  // From CopyPromptTexts. Empty without `echo`.
};

// `echo` needs each prompt as it was sent, because decoding its tokens might not give the same
// bytes. A prompt that was sent as ids gets an empty string.
std::vector<std::string> CopyPromptTexts(const RequestDraft& draft) {
  std::vector<std::string> texts;
  texts.reserve(draft.prompts.size());
  for (const Prompt& prompt : draft.prompts) {
    std::string& copy = texts.emplace_back();
    if (const auto* text = std::get_if<std::string>(&prompt)) copy = *text;
  }
  return texts;
}

// With `echo`, `logprobs` covers the prompt too, so the prompt must be scored.
void ScoreEchoedPrompt(RequestDraft& draft) {
  if (!draft.sampling.logprobs) return;
  if (!draft.prompt_logprobs) {
    draft.prompt_logprobs.emplace();
    draft.field_names.emplace_back("prompt_logprobs.top", "logprobs");
  }
  // A negative count stays, for the validator to refuse.
  int64_t& top = draft.prompt_logprobs->top;
  if (top >= 0) top = std::max(top, *draft.sampling.logprobs);
}

}  // namespace

absl::StatusOr<ParsedRequest> ParseCompletion(JsonValue body, std::string_view model_name,
                                              bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  RequestDraft draft;
  ReplyOptions options;
  ReadSharedFields(fields, model_name, draft, options);
  if (!draft.sampling.max_tokens) draft.sampling.max_tokens = kDefaultMaxTokens;
  bool echo = false;
  fields.Read("logprobs", draft.sampling.logprobs);
  fields.Read("echo", echo);
  fields.Refuse({"suffix"}, {R"("")"});
  const JsonValue prompt = fields.Take("prompt");
  RETURN_IF_ERROR(fields.Finish());

  ASSIGN_OR_RETURN(draft.prompts, ToPrompts(prompt, "prompt"));
  std::vector<std::string> echoed_prompts;
  if (echo) {
    ScoreEchoedPrompt(draft);
    echoed_prompts = CopyPromptTexts(draft);
  }
  return ParsedRequest{std::move(draft),
                       std::make_unique<CompletionWriter>(options, std::move(echoed_prompts))};
}

}  // namespace cistern::openai
