#include "scheduler/dialects/openai/reply.h"

#include <algorithm>
#include <ctime>
#include <string>
#include <vector>

#include "scheduler/dialects/openai/logprobs.h"

namespace cistern {
namespace {

// How much of a choice has been written.
struct ChoiceProgress {
  bool begun = false;
  int num_tokens = 0;
  TextCursor cursor;
};

bool IsChat(const ReplyContext& reply) { return reply.format.dialect == Dialect::kChat; }

void WriteUsage(JsonWriter& json, const Usage& usage) {
  json.Key("usage").BeginObject();
  json.Key("prompt_tokens").Int(usage.num_prompt_tokens);
  json.Key("completion_tokens").Int(usage.num_generated_tokens);
  json.Key("total_tokens").Int(usage.num_prompt_tokens + usage.num_generated_tokens);
  json.Key("prompt_tokens_details").BeginObject();
  json.Key("cached_tokens").Int(usage.num_cached_tokens).EndObject().EndObject();
}

// Leaves the object open.
void BeginEnvelope(const ReplyContext& reply, std::time_t created) {
  JsonWriter& json = reply.json;
  const std::string_view chat_object =
      reply.request().stream ? "chat.completion.chunk" : "chat.completion";
  json.BeginObject().Key("id").BeginString().AddToString(IsChat(reply) ? "chatcmpl-" : "cmpl-");
  json.AddToString(reply.request().id).EndString();
  json.Key("object").String(IsChat(reply) ? chat_object : "text_completion");
  json.Key("created").Int(created).Key("model").String(reply.model.name);
}

// vLLM puts these in each choice of a completion, and at the top of a chat completion.
ReplyCoroutine WritePromptFields(const ReplyContext& reply, int choice) {
  if (reply.format.return_token_ids) {
    reply.json.Key("prompt_token_ids");
    co_yield WriteTokenIds(reply.json, reply.TaskOf(choice).prompt);
  }
  if (reply.format.prompt_logprobs) {
    reply.json.Key("prompt_logprobs");
    co_yield WritePromptLogprobs(reply, choice);
  }
}

ReplyCoroutine AddPromptText(const ReplyContext& reply, int choice) {
  const std::string_view sent = reply.format.echo_texts[reply.request().PromptOf(choice)];
  if (!sent.empty()) {
    co_yield AddToLongString(reply.json, sent);
    co_return;
  }
  Utf8Stream utf8;
  std::string text;
  for (const TokenId token : reply.TaskOf(choice).prompt) {
    if (reply.json.full()) co_yield Progress::kMore;
    utf8.Append(reply.model.tokenizer->TokenBytes(token), text);
    reply.json.AddToString(text);
    text.clear();
  }
  utf8.Flush(text);
  reply.json.AddToString(text);
}

// vLLM's `stop_reason` is the client's stop string or token, and null for the model's own.
ReplyCoroutine WriteFinishFields(const ReplyContext& reply, const Finish& finish,
                                 std::optional<std::string_view> stop_string) {
  JsonWriter& json = reply.json;
  const std::vector<TokenId>& eos = reply.model.eos_tokens;
  json.Key("finish_reason").String(NameOf(finish.reason)).Key("stop_reason");
  if (stop_string) {
    co_yield WriteLongString(json, *stop_string);
  } else if (finish.stop_token && std::ranges::find(eos, *finish.stop_token) == eos.end()) {
    json.Int(*finish.stop_token);
  } else {
    json.Null();
  }
}

// A whole choice, or with `delta`, which is then also the output, the next part of one.
ReplyCoroutine WriteChoice(const ReplyContext& reply, int choice, const ChoiceOutput& output,
                           const Delta* delta, ChoiceProgress& progress) {
  JsonWriter& json = reply.json;
  const bool first = !std::exchange(progress.begun, true);
  const bool echo = first && reply.format.echo;
  json.BeginObject().Key("index").Int(choice);

  if (IsChat(reply)) {
    json.Key(delta != nullptr ? "delta" : "message").BeginObject();
    if (delta == nullptr) json.Key("role").String("assistant");
  }
  json.Key(IsChat(reply) ? "content" : "text").BeginString();
  if (echo) co_yield AddPromptText(reply, choice);
  std::optional<std::string_view> stop_string;
  if (delta != nullptr) {
    stop_string = delta->stop_string;
    co_yield AddToLongString(json, delta->text);
  } else {
    co_yield AddOutputText(reply, output, stop_string);
  }
  json.EndString();
  if (IsChat(reply)) json.EndObject();

  json.Key("logprobs");
  if (!reply.request().wants_logprobs) {
    json.Null();
  } else if (IsChat(reply)) {
    co_yield WriteChatLogprobs(reply, output);
  } else {
    co_yield WriteCompletionLogprobs(reply, choice, echo, output, progress.cursor);
  }
  if (first && !IsChat(reply)) co_yield WritePromptFields(reply, choice);
  if (reply.format.return_token_ids) {
    json.Key("token_ids");
    co_yield WriteTokenIds(json, output.tokens);
  }
  if (output.finish) {
    co_yield WriteFinishFields(reply, *output.finish, stop_string);
  } else {
    json.Key("finish_reason").Null();
  }
  json.EndObject();
}

// What follows the choices in an event that has one.
void WriteRunningUsage(const ReplyContext& reply, const Delta& delta, int num_tokens) {
  if (!reply.format.include_usage) return;
  if (!reply.format.continuous_usage) {
    reply.json.Key("usage").Null();
    return;
  }
  WriteUsage(reply.json, {.num_prompt_tokens = std::ssize(reply.TaskOf(delta.choice).prompt),
                          .num_cached_tokens = delta.finish ? delta.finish->num_cached_tokens : 0,
                          .num_generated_tokens = num_tokens});
}

// A chat's choice begins with an event that has only the role: OpenAI's client would count any
// logprobs in it twice. It waits for the first delta, since benchmarks time the first event.
ReplyCoroutine WriteRoleEvent(const ReplyContext& reply, const Delta& delta, std::time_t created,
                              bool is_first_event) {
  JsonWriter& json = reply.json;
  BeginEvent(json);
  BeginEnvelope(reply, created);
  json.Key("choices").BeginArray().BeginObject().Key("index").Int(delta.choice);
  json.Key("delta").BeginObject().Key("role").String("assistant").Key("content").String("");
  json.EndObject().Key("logprobs").Null().Key("finish_reason").Null().EndObject().EndArray();
  if (is_first_event) co_yield WritePromptFields(reply, 0);
  WriteRunningUsage(reply, delta, 0);
  EndEvent(json.EndObject());
  if (json.full()) co_yield Progress::kMore;
}

}  // namespace

Usage UsageOf(const Generation& generation) {
  Usage usage;
  for (int choice = 0; choice < generation.request().num_choices(); ++choice) {
    usage.Add(generation.request(), choice, *generation.output(choice).finish);
  }
  return usage;
}

ReplyCoroutine WriteOpenAiReply(const ReplyContext& reply) {
  JsonWriter& json = reply.json;
  BeginEnvelope(reply, std::time(nullptr));
  json.Key("choices").BeginArray();
  for (int choice = 0; choice < reply.request().num_choices(); ++choice) {
    if (json.full()) co_yield Progress::kMore;
    const ChoiceOutput& output = reply.generation.output(choice);
    ChoiceProgress progress;
    co_yield WriteChoice(reply, choice, output, nullptr, progress);
  }
  json.EndArray();
  if (IsChat(reply)) co_yield WritePromptFields(reply, 0);
  WriteUsage(json, UsageOf(reply.generation));
  json.EndObject();
}

ReplyCoroutine WriteOpenAiStream(const ReplyContext& reply) {
  JsonWriter& json = reply.json;
  const std::time_t created = std::time(nullptr);
  std::vector<ChoiceProgress> choices(reply.request().num_choices());
  Usage usage;
  bool first = true;
  while (true) {
    if (json.full()) co_yield Progress::kMore;
    const std::optional<Delta> delta = reply.generation.Next();
    if (!delta) {
      if (reply.generation.ending()) break;
      co_yield Progress::kWaiting;
      continue;
    }
    ChoiceProgress& progress = choices[delta->choice];
    if (IsChat(reply) && !progress.begun) {
      co_yield WriteRoleEvent(reply, *delta, created, first);
      first = false;
    }
    progress.num_tokens += static_cast<int>(delta->tokens.size());
    if (delta->finish) usage.Add(reply.request(), delta->choice, *delta->finish);

    BeginEvent(json);
    BeginEnvelope(reply, created);
    json.Key("choices").BeginArray();
    co_yield WriteChoice(reply, delta->choice, *delta, &*delta, progress);
    json.EndArray();
    WriteRunningUsage(reply, *delta, progress.num_tokens);
    EndEvent(json.EndObject());
  }
  if (reply.format.include_usage && reply.generation.ending()->ok()) {
    BeginEvent(json);
    BeginEnvelope(reply, created);
    WriteUsage(json.Key("choices").BeginArray().EndArray(), usage);
    EndEvent(json.EndObject());
  }
  co_yield WriteStreamEnd(reply);
}

int64_t OpenAiStreamBytes(const ValidRequest& request) {
  return request.num_choices() * int64_t{sizeof(ChoiceProgress)};
}

}  // namespace cistern
