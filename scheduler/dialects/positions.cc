#include "scheduler/dialects/positions.h"

#include <algorithm>
#include <cmath>

namespace cistern {

std::optional<size_t> Position::Rank() const {
  const auto found = std::ranges::find(top, token, &TokenLogprob::token);
  if (found == top.end()) return std::nullopt;
  return found - top.begin() + 1;
}

Positions Positions::OfPrompt(const ReplyContext& reply, int choice, size_t first,
                              int64_t num_top) {
  const Task& task = reply.request().TaskOf(choice);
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

}  // namespace cistern
