// What the replies of every dialect are made of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "scheduler/dialects/generation_request.h"
#include "scheduler/engine/request/generation.h"
#include "scheduler/engine/served_model.h"
#include "scheduler/json/writer.h"

namespace cistern {

// An accepted request, and where its reply goes.
struct ReplyContext {
  const ServedModel& model;
  const ReplyFormat& format;
  Generation& generation;
  JsonWriter& json;

  const ValidRequest& request() const { return generation.request(); }
  const Task& TaskOf(int choice) const { return request().tasks[request().PromptOf(choice)]; }
};

// A token, with its logprob and the likeliest alternatives if it was scored.
struct Position {
  TokenId token = 0;
  std::optional<float> logprob;
  std::span<const TokenLogprob> top;

  // From 1. Unset if the token is not among the alternatives.
  std::optional<size_t> Rank() const;
};

// A view of tokens and the flat list of their logprobs.
class Positions {
 public:
  Positions() = default;

  // From position `first` on, each with at most `num_top` alternatives.
  static Positions OfPrompt(const ReplyContext& reply, int choice, size_t first, int64_t num_top);
  static Positions OfOutput(const ReplyContext& reply, const ChoiceOutput& output);

  size_t size() const { return tokens_.size(); }
  Position operator[](size_t index) const;

 private:
  std::span<const TokenId> tokens_;
  std::span<const TokenLogprob> logprobs_;
  size_t first_scored_ = 0;
  size_t stride_ = 1;
  size_t num_top_ = 0;
};

// JSON has no infinity, so an impossible token gets OpenAI's -9999. An unset logprob is null.
void WriteLogprob(JsonWriter& json, std::optional<float> logprob);

// Adds a choice's text so far to the open string. `stop_string` is set if one has ended the choice.
ReplyCoroutine AddOutputText(const ReplyContext& reply, const ChoiceOutput& output,
                             std::optional<std::string_view>& stop_string);

// A server-sent event holds one JSON value.
inline void BeginEvent(JsonWriter& json) { json.Raw("data: "); }
inline void EndEvent(JsonWriter& json) { json.Raw("\n\n"); }

// Sends the error, if the request has failed, and then the marker that ends every stream.
ReplyCoroutine WriteStreamEnd(const ReplyContext& reply);

}  // namespace cistern
