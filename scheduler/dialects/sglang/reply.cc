#include "scheduler/dialects/sglang/reply.h"

#include <algorithm>
#include <vector>

#include "common/utf8.h"

namespace cistern {
namespace {

size_t LogprobsPerToken(const ValidRequest& request) {
  return request.wants_logprobs ? LogprobsPerPosition(request.sampling().num_top_logprobs) : 0;
}

// [logprob, id, text or null]
void WriteEntry(const ReplyContext& reply, TokenId token, std::optional<float> logprob) {
  JsonWriter& json = reply.json;
  WriteLogprob(json.BeginArray(), logprob);
  json.Int(token);
  if (reply.format.text_in_logprobs) {
    json.String(ToValidUtf8(reply.model.tokenizer->TokenBytes(token)));
  } else {
    json.Null();
  }
  json.EndArray();
}

ReplyCoroutine WriteLogprobs(const ReplyContext& reply, const Positions& positions,
                             std::string_view tokens_key, std::string_view top_key) {
  JsonWriter& json = reply.json;
  json.Key(tokens_key).BeginArray();
  for (size_t index = 0; index < positions.size(); ++index) {
    if (json.full()) co_yield Progress::kMore;
    WriteEntry(reply, positions[index].token, positions[index].logprob);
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
      WriteEntry(reply, top.token, top.logprob);
    }
    json.EndArray();
  }
  json.EndArray();
}

ReplyCoroutine WriteFinish(JsonWriter& json, const Finish& finish,
                           std::optional<std::string_view> stop_string) {
  json.BeginObject().Key("type").String(NameOf(finish.reason));
  if (stop_string) {
    json.Key("matched");
    co_yield WriteLongString(json, *stop_string);
  } else if (finish.stop_token) {
    json.Key("matched").Int(*finish.stop_token);
  } else if (finish.reason == FinishReason::kLength) {
    json.Key("length").Int(finish.num_generated_tokens);
  }
  json.EndObject();
}

ReplyCoroutine WriteChoice(const ReplyContext& reply, int choice, const ChoiceOutput& output) {
  JsonWriter& json = reply.json;
  const ValidRequest& request = reply.request();
  const Task& task = reply.TaskOf(choice);
  std::optional<std::string_view> stop_string;
  json.BeginObject().Key("text").BeginString();
  co_yield AddOutputText(reply, output, stop_string);
  json.EndString().Key("output_ids");
  co_yield WriteTokenIds(json, output.tokens);
  if (request.stream && reply.format.batch) json.Key("index").Int(choice);

  json.Key("meta_info").BeginObject().Key("id").String(request.id).Key("finish_reason");
  if (output.finish) {
    co_yield WriteFinish(json, *output.finish, stop_string);
  } else {
    json.Null();
  }
  json.Key("prompt_tokens").Int(std::ssize(task.prompt));
  json.Key("completion_tokens").Int(std::ssize(output.tokens));
  json.Key("cached_tokens").Int(output.finish ? output.finish->num_cached_tokens : 0);
  if (request.wants_logprobs) {
    const size_t first = reply.format.first_listed.value_or(std::ssize(task.prompt) - 1);
    Positions positions = Positions::OfPrompt(reply, choice, first, kMaxTopLogprobs);
    co_yield WriteLogprobs(reply, positions, "input_token_logprobs", "input_top_logprobs");
    positions = Positions::OfOutput(reply, output);
    co_yield WriteLogprobs(reply, positions, "output_token_logprobs", "output_top_logprobs");
  }
  json.EndObject().EndObject();
}

void Append(const ReplyContext& reply, const Delta& delta, ChoiceOutput& output) {
  const size_t max_tokens = reply.TaskOf(delta.choice).max_tokens;
  output.tokens.reserve(max_tokens);
  output.logprobs.reserve(max_tokens * LogprobsPerToken(reply.request()));
  output.tokens.insert(output.tokens.end(), delta.tokens.begin(), delta.tokens.end());
  output.logprobs.insert(output.logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
  output.finish = delta.finish;
}

}  // namespace

ReplyCoroutine WriteSglangReply(const ReplyContext& reply) {
  if (reply.format.batch) reply.json.BeginArray();
  for (int choice = 0; choice < reply.request().num_choices(); ++choice) {
    if (reply.json.full()) co_yield Progress::kMore;
    co_yield WriteChoice(reply, choice, reply.generation.output(choice));
  }
  if (reply.format.batch) reply.json.EndArray();
}

ReplyCoroutine WriteSglangStream(const ReplyContext& reply) {
  std::vector<ChoiceOutput> outputs(reply.request().num_choices());
  while (true) {
    if (reply.json.full()) co_yield Progress::kMore;
    const std::optional<Delta> delta = reply.generation.Next();
    if (!delta) {
      if (reply.generation.ending()) break;
      co_yield Progress::kWaiting;
      continue;
    }
    Append(reply, *delta, outputs[delta->choice]);
    BeginEvent(reply.json);
    co_yield WriteChoice(reply, delta->choice, outputs[delta->choice]);
    EndEvent(reply.json);
  }
  co_yield WriteStreamEnd(reply);
}

void SkipFirstListedScore(const ReplyFormat& format, ValidRequest& request) {
  if (!format.first_listed) return;
  for (Task& task : request.tasks) {
    task.scoring->start =
        static_cast<int>(std::min(*format.first_listed + 1, std::ssize(task.prompt)));
  }
}

int64_t SglangStreamBytes(const ValidRequest& request) {
  const size_t token_bytes = sizeof(TokenId) + LogprobsPerToken(request) * sizeof(TokenLogprob);
  size_t bytes = 0;
  for (const Task& task : request.tasks) {
    bytes += task.num_choices * (2 * sizeof(ChoiceOutput) + task.max_tokens * token_bytes);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace cistern
