#include "scheduler/dialects/sglang/reply.h"

#include <vector>

#include "common/utf8.h"
#include "scheduler/dialects/choice_text.h"
#include "scheduler/dialects/kept_output.h"
#include "scheduler/dialects/positions.h"
#include "scheduler/dialects/server_events.h"

namespace cistern::sglang {
namespace {

// [logprob, id, text or null]
void WriteEntry(const ReplyContext& reply, const ReplyOptions& options, TokenId token,
                std::optional<float> logprob) {
  JsonWriter& json = reply.json;
  WriteLogprob(json.BeginArray(), logprob);
  json.Int(token);
  if (options.text_in_logprobs) {
    json.String(ToValidUtf8(reply.model.tokenizer->TokenBytes(token)));
  } else {
    json.Null();
  }
  json.EndArray();
}

ReplyCoroutine WriteLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                             const Positions& positions, std::string_view tokens_key,
                             std::string_view top_key) {
  JsonWriter& json = reply.json;
  json.Key(tokens_key).BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    WriteEntry(reply, options, positions[index].token, positions[index].logprob);
  }
  json.EndArray();
  if (reply.request().sampling().num_top_logprobs == 0) co_return;

  json.Key(top_key).BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    const Position position = positions[index];
    if (!position.logprob) {
      json.Null();
      continue;
    }
    json.BeginArray();
    for (const TokenLogprob& top : position.top) {
      if (json.full()) co_yield Progress::kMore;
      WriteEntry(reply, options, top.token, top.logprob);
    }
    json.EndArray();
  }
  json.EndArray();
}

ReplyCoroutine WriteFinish(JsonWriter& json, const FinishEvent& finish) {
  json.BeginObject().Key("type").String(NameOf(finish.reason));
  if (finish.stop_string) {
    json.Key("matched");
    co_yield WriteLongString(json, *finish.stop_string);
  } else if (finish.stop_token) {
    json.Key("matched").Int(*finish.stop_token);
  } else if (finish.reason == FinishReason::kLength) {
    json.Key("length").Int(finish.num_generated_tokens);
  }
  json.EndObject();
}

// `output` is all of the choice so far.
ReplyCoroutine WriteChoice(const ReplyContext& reply, const ReplyOptions& options, int choice,
                           const ChoiceOutput& output) {
  JsonWriter& json = reply.json;
  const ValidRequest& request = reply.request();
  const Task& task = request.TaskOf(choice);
  json.BeginObject().Key("text").BeginString();
  std::optional<FinishEvent> finish;
  // A new reader, because a stream repeats the text from its start.
  ChoiceReader reader(request, choice);
  co_yield AddChoiceText(json, reader, output, finish);
  json.EndString().Key("output_ids");
  co_yield WriteTokenIds(json, output.tokens);
  if (request.stream() && options.batch) json.Key("index").Int(choice);

  json.Key("meta_info").BeginObject().Key("id").String(request.id()).Key("finish_reason");
  if (finish) {
    co_yield WriteFinish(json, *finish);
  } else {
    json.Null();
  }
  json.Key("prompt_tokens").Int(std::ssize(task.prompt));
  json.Key("completion_tokens").Int(std::ssize(output.tokens));
  json.Key("cached_tokens").Int(finish ? finish->num_cached_tokens : 0);
  if (request.wants_logprobs()) {
    const size_t first = options.first_listed.value_or(std::ssize(task.prompt) - 1);
    Positions positions = Positions::OfPrompt(reply, choice, first, kMaxTopLogprobs);
    co_yield WriteLogprobs(reply, options, positions, "input_token_logprobs", "input_top_logprobs");
    positions = Positions::OfOutput(reply, output);
    co_yield WriteLogprobs(reply, options, positions, "output_token_logprobs",
                           "output_top_logprobs");
  }
  json.EndObject().EndObject();
}

class Writer final : public ReplyWriter {
 public:
  explicit Writer(const ReplyOptions& options) : options_(options) {}

  int64_t HeldBytes(const ValidRequest& request) const override {
    return request.stream() ? int64_t{2 * sizeof(ChoiceOutput)} * request.num_choices() : 0;
  }

  int64_t HeldBytesPerToken(const ValidRequest& request) const override {
    return request.stream() ? KeptBytesPerToken(request) : 0;
  }

  ReplyCoroutine WriteWhole(const ReplyContext& reply) override {
    if (options_.batch) reply.json.BeginArray();
    for (int choice = 0; choice < reply.request().num_choices(); ++choice) {
      if (reply.json.full()) co_yield Progress::kMore;
      co_yield WriteChoice(reply, options_, choice, reply.generation.output(choice));
    }
    if (options_.batch) reply.json.EndArray();
  }

  // As in SGLang, each event repeats all of its choice so far.
  ReplyCoroutine WriteDelta(const ReplyContext& reply, const Delta& delta) override {
    outputs_.resize(reply.request().num_choices());
    ChoiceOutput& output = outputs_[delta.choice];
    KeepDelta(reply.request(), delta, output);
    BeginServerEvent(reply.json);
    co_yield WriteChoice(reply, options_, delta.choice, output);
    EndServerEvent(reply.json);
  }

  ReplyCoroutine WriteStreamEnd(const ReplyContext& reply, const absl::Status& ending) override {
    return WriteLastServerEvents(reply.json, ending);
  }

 private:
  ReplyOptions options_;
  std::vector<ChoiceOutput> outputs_;  // Each choice of a stream, so far.
};

}  // namespace

std::unique_ptr<ReplyWriter> MakeWriter(const ReplyOptions& options) {
  return std::make_unique<Writer>(options);
}

}  // namespace cistern::sglang
