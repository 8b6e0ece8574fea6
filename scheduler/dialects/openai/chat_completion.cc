#include "scheduler/dialects/openai/chat_completion.h"

#include <memory>
#include <optional>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/choice_text.h"
#include "scheduler/dialects/openai/reply.h"
#include "scheduler/dialects/openai/request.h"
#include "scheduler/dialects/server_events.h"

namespace cistern::openai {
namespace {

class ChatWriter final : public Writer {
 public:
  explicit ChatWriter(const ReplyOptions& options)
      : Writer({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, options) {}

 private:
  ReplyCoroutine WriteChoice(const ReplyContext& reply, int choice, const ChoiceOutput& output,
                             ChoiceProgress& /*progress*/) override {
    JsonWriter& json = reply.json;
    json.BeginObject().Key("index").Int(choice);
    if (reply.request().stream()) {
      json.Key("delta").BeginObject();
    } else {
      json.Key("message").BeginObject().Key("role").String("assistant");
    }
    json.Key("content").BeginString();
    std::optional<FinishEvent> finish;
    co_yield AddChoiceText(json, reply.generation.reader(choice), output, finish);
    json.EndString().EndObject().Key("logprobs");
    if (reply.request().wants_logprobs()) {
      co_yield WriteChatLogprobs(reply, options(), output);
    } else {
      json.Null();
    }
    co_yield EndChoice(reply, output, finish);
  }

  // A choice begins with an event that has only the role, because OpenAI's client would count any
  // logprobs in that event twice. It waits for the first delta: benchmarks time the first event.
  ReplyCoroutine WriteBeforeFirstDelta(const ReplyContext& reply, const Delta& delta) override {
    JsonWriter& json = reply.json;
    BeginServerEvent(json);
    BeginEnvelope(reply);
    json.BeginObject().Key("index").Int(delta.choice);
    json.Key("delta").BeginObject().Key("role").String("assistant").Key("content").String("");
    json.EndObject().Key("logprobs").Null().Key("finish_reason").Null().EndObject().EndArray();
    if (!std::exchange(wrote_prompt_fields_, true)) co_yield WritePromptFields(reply, 0);
    WriteRunningUsage(reply, delta, 0);
    EndServerEvent(json.EndObject());
    if (json.full()) co_yield Progress::kMore;
  }

  // A chat has one prompt, so vLLM puts its fields beside `choices`, and not in each choice.
  ReplyCoroutine WriteAfterChoices(const ReplyContext& reply) override {
    return WritePromptFields(reply, 0);
  }

  bool wrote_prompt_fields_ = false;
};

void ReadLogprobs(Fields& fields, RequestDraft& draft) {
  bool logprobs = false;
  int64_t top_logprobs = 0;
  fields.Read("logprobs", logprobs);
  fields.Read("top_logprobs", top_logprobs);
  if (logprobs) {
    draft.sampling.logprobs = top_logprobs;
    draft.field_names.emplace_back("logprobs", "top_logprobs");
  } else if (top_logprobs != 0) {
    fields.Update(FieldError("top_logprobs", "needs logprobs to be true"));
  }
}

}  // namespace

absl::StatusOr<ParsedRequest> ParseChatCompletion(JsonValue body, std::string_view model_name,
                                                  bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  RequestDraft draft;
  ReplyOptions options;
  ReadSharedFields(fields, model_name, draft, options);
  draft.prompts.emplace_back(ReadChat(fields.Take("messages"), fields, std::ssize(body.text())));
  ReadLogprobs(fields, draft);
  fields.Refuse({"tool_choice", "function_call"}, {R"("none")", R"("auto")"});
  fields.Refuse({"modalities"}, {R"(["text"])"});
  fields.AllowNeutral({"verbosity"}, {R"("medium")"});
  fields.Refuse({"echo"}, {"false"});
  fields.Ignore({"parallel_tool_calls", "prediction"});
  RETURN_IF_ERROR(fields.Finish());
  return ParsedRequest{std::move(draft), std::make_unique<ChatWriter>(options)};
}

}  // namespace cistern::openai
