// Tokens with their logprobs, for the dialects' writers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "scheduler/dialects/dialect.h"

namespace cistern {

// A token, with its logprob and the likeliest alternatives if it was scored.
struct Position {
  TokenId token = 0;
  std::optional<float> logprob;
  std::span<const TokenLogprob> top;

  // The token's rank among the alternatives, from 1. Unset if it is not one of them.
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

}  // namespace cistern
