#include "scheduler/dialects/openai/reply.h"

#include <algorithm>

#include "scheduler/dialects/server_events.h"

namespace cistern::openai {
namespace {

// Leaves the object open.
void BeginUsage(JsonWriter& json, const Usage& usage) {
  json.Key("usage").BeginObject();
  json.Key("prompt_tokens").Int(usage.num_prompt_tokens);
  json.Key("completion_tokens").Int(usage.num_generated_tokens);
  json.Key("total_tokens").Int(usage.num_prompt_tokens + usage.num_generated_tokens);
  json.Key("prompt_tokens_details").BeginObject();
  json.Key("cached_tokens").Int(usage.num_cached_tokens).EndObject();
}

}  // namespace

int64_t Writer::HeldBytes(const ValidRequest& request) const {
  return request.stream() ? request.num_choices() * int64_t{sizeof(ChoiceProgress)} : 0;
}

ReplyCoroutine Writer::WriteWhole(const ReplyContext& reply) {
  JsonWriter& json = reply.json;
  created_ = std::time(nullptr);
  BeginEnvelope(reply);
  for (int choice = 0; choice < reply.request().num_choices(); ++choice) {
    if (json.full()) co_yield Progress::kMore;
    ChoiceProgress progress;
    co_yield WriteChoice(reply, choice, reply.generation.output(choice), progress);
  }
  json.EndArray();
  co_yield WriteAfterChoices(reply);
  WriteFinalUsage(reply, UsageOf(reply.generation));
  json.EndObject();
}

ReplyCoroutine Writer::WriteDelta(const ReplyContext& reply, const Delta& delta) {
  JsonWriter& json = reply.json;
  if (choices_.empty()) choices_.resize(reply.request().num_choices());
  ChoiceProgress& progress = choices_[delta.choice];
  if (!progress.begun) co_yield WriteBeforeFirstDelta(reply, delta);

  BeginChunk(reply);
  co_yield WriteChoice(reply, delta.choice, delta, progress);
  json.EndArray();
  progress.begun = true;
  progress.num_tokens += static_cast<int>(delta.tokens.size());
  EndChunk(reply, delta.choice, delta, progress.num_tokens);
  if (delta.finish) usage_.Add(reply.request(), delta.choice, *delta.finish);
}

ReplyCoroutine Writer::WriteStreamEnd(const ReplyContext& reply, const absl::Status& ending) {
  JsonWriter& json = reply.json;
  if (options_.include_usage && ending.ok()) {
    BeginChunk(reply);
    json.EndArray();
    WriteFinalUsage(reply, usage_);
    EndServerEvent(json.EndObject());
  }
  return WriteLastServerEvents(json, ending);
}

void Writer::BeginEnvelope(const ReplyContext& reply) const {
  JsonWriter& json = reply.json;
  const ValidRequest& request = reply.request();
  json.BeginObject().Key("id").BeginString().AddToString(names_.id_prefix);
  json.AddToString(request.id()).EndString();
  json.Key("object").String(request.stream() ? names_.stream_object : names_.whole_object);
  json.Key("created").Int(created_).Key("model").String(reply.model.name);
  json.Key("choices").BeginArray();
}

void Writer::BeginChunk(const ReplyContext& reply) const {
  BeginServerEvent(reply.json);
  BeginEnvelope(reply);
}

void Writer::EndChunk(const ReplyContext& reply, int choice, const ChoiceOutput& output,
                      int num_tokens) const {
  JsonWriter& json = reply.json;
  if (options_.include_usage && options_.continuous_usage) {
    BeginUsage(json, {.num_prompt_tokens = std::ssize(reply.request().TaskOf(choice).prompt),
                      .num_cached_tokens = output.finish ? output.finish->num_cached_tokens : 0,
                      .num_generated_tokens = num_tokens});
    json.EndObject();
  } else if (options_.include_usage) {
    json.Key("usage").Null();
  }
  EndServerEvent(json.EndObject());
}

void Writer::WriteFinalUsage(const ReplyContext& reply, const Usage& usage) const {
  JsonWriter& json = reply.json;
  BeginUsage(json, usage);
  if (reply.request().reply_rules() != nullptr) {
    json.Key("completion_tokens_details").BeginObject();
    json.Key("reasoning_tokens").Int(num_reasoning_tokens_).EndObject();
  }
  json.EndObject();
}

ReplyCoroutine Writer::WritePromptFields(const ReplyContext& reply, int choice) const {
  if (options_.return_token_ids) {
    reply.json.Key("prompt_token_ids");
    co_yield WriteTokenIds(reply.json, reply.request().TaskOf(choice).prompt);
  }
  if (options_.prompt_logprobs) {
    reply.json.Key("prompt_logprobs");
    co_yield WritePromptLogprobs(reply, options_, choice);
  }
}

ReplyCoroutine Writer::EndChoice(const ReplyContext& reply, const ChoiceOutput& output,
                                 const std::optional<FinishEvent>& finish) {
  JsonWriter& json = reply.json;
  if (options_.return_token_ids) {
    json.Key("token_ids");
    co_yield WriteTokenIds(json, output.tokens);
  }
  json.Key("finish_reason");
  if (!finish) {
    json.Null().EndObject();
    co_return;
  }
  num_reasoning_tokens_ += finish->num_reasoning_tokens;
  // vLLM's `stop_reason` is the client's stop string or token, and null for the model's own.
  json.String(NameOf(finish->reason)).Key("stop_reason");
  const std::vector<TokenId>& eos = reply.model.eos_tokens;
  if (finish->stop_string) {
    co_yield WriteLongString(json, *finish->stop_string);
  } else if (finish->stop_token && std::ranges::find(eos, *finish->stop_token) == eos.end()) {
    json.Int(*finish->stop_token);
  } else {
    json.Null();
  }
  json.EndObject();
}

}  // namespace cistern::openai
