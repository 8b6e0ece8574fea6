#include "scheduler/dialects/reply_parts.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "scheduler/dialects/http_error.h"
#include "scheduler/text/text_stream.h"

namespace cistern {

std::optional<size_t> Position::Rank() const {
  const auto found = std::ranges::find(top, token, &TokenLogprob::token);
  if (found == top.end()) return std::nullopt;
  return found - top.begin() + 1;
}

Positions Positions::OfPrompt(const ReplyContext& reply, int choice, size_t first,
                              int64_t num_top) {
  const Task& task = reply.TaskOf(choice);
  Positions positions;
  positions.tokens_ = std::span(task.prompt).subspan(first);
  if (task.scoring) {
    positions.logprobs_ = reply.generation.prompt_logprobs(reply.request().PromptOf(choice));
    positions.first_scored_ = task.scoring->start - first;
    positions.stride_ = LogprobsPerPosition(task.scoring->num_top);
    positions.num_top_ = std::min<int64_t>(num_top, task.scoring->num_top);
  }
  return positions;
}

Positions Positions::OfOutput(const ReplyContext& reply, const ChoiceOutput& output) {
  const int num_top = reply.request().sampling().num_top_logprobs;
  Positions positions;
  positions.tokens_ = output.tokens;
  positions.logprobs_ = output.logprobs;
  positions.stride_ = LogprobsPerPosition(num_top);
  positions.num_top_ = num_top;
  return positions;
}

Position Positions::operator[](size_t index) const {
  // An abort can leave the end of a prompt unscored.
  const bool scored = index >= first_scored_ && index - first_scored_ < logprobs_.size() / stride_;
  if (!scored) return {.token = tokens_[index]};
  const std::span<const TokenLogprob> entries =
      logprobs_.subspan((index - first_scored_) * stride_);
  return {
      .token = tokens_[index], .logprob = entries[0].logprob, .top = entries.subspan(1, num_top_)};
}

void WriteLogprob(JsonWriter& json, std::optional<float> logprob) {
  if (logprob) {
    json.Number(std::isfinite(*logprob) ? *logprob : -9999);
  } else {
    json.Null();
  }
}

ReplyCoroutine AddOutputText(const ReplyContext& reply, const ChoiceOutput& output,
                             std::optional<std::string_view>& stop_string) {
  TextStream stream(*reply.request().text_rules);
  std::string text;
  for (const TokenId& token : output.tokens) {
    if (&token == &output.tokens.back() && output.finish && output.finish->stop_token) {
      stream.AppendStopToken(token, text);
    } else {
      stream.Append(token, text);
    }
    if (text.size() < 128) continue;
    co_yield AddToLongString(reply.json, text);
    text.clear();
  }
  if (output.finish) stream.Flush(text);
  co_yield AddToLongString(reply.json, text);
  stop_string = stream.stop_string();
}

ReplyCoroutine WriteStreamEnd(const ReplyContext& reply) {
  const absl::Status ending = *reply.generation.ending();
  if (!ending.ok()) {
    BeginEvent(reply.json);
    ReplyCoroutine error = WriteError(reply.json, ToHttpError(ending));
    co_yield std::move(error);
    EndEvent(reply.json);
  }
  reply.json.Raw("data: [DONE]\n\n");
}

}  // namespace cistern
