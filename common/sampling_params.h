#pragma once

#include <cstdint>
#include <vector>

#include "common/ids.h"

namespace cistern {

// A worker's slot has a fixed capacity for each of these.
inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 512;
inline constexpr int kMaxStopTokens = 128;

// Temperatures under this are greedy: dividing by them could overflow.
inline constexpr float kMinTemperature = 1e-5F;

struct LogitBias {
  TokenId token = 0;
  float bias = 0;
};

// Shapes the distribution that a token is drawn from. The fields apply in the order given, which
// is vLLM's, after the logit biases and the ban on stop tokens.
struct SamplingRules {
  float repetition_penalty = 1;  // Of tokens in the prompt or the output; as in transformers.
  float frequency_penalty = 0;   // Subtracted once for each time that a token was generated.
  float presence_penalty = 0;    // Subtracted once from each token that was generated.
  float temperature = 1;         // Greedy takes the lowest id among equals.
  float min_p = 0;               // Keeps tokens at least this share as likely as the likeliest.
  int top_k = 0;                 // Keeps this many; 0 keeps all. Among equals, lower ids stay.
  float top_p = 1;               // Keeps the fewest that reach this mass, and always one.
  uint64_t seed = 0;             // A draw is a function of the seed, the choice and the position.

  constexpr bool has_penalties() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }
};

// All that a worker needs to choose a sequence's tokens.
struct SamplingParams {
  SamplingRules rules;
  std::vector<LogitBias> logit_bias;
  std::vector<TokenId> stop_tokens;  // Each ends the sequence, and is banned until `min_tokens`.
  int min_tokens = 0;
  int num_top_logprobs = 0;
};

// The model's own log probability of a token: before temperature, penalties and bias.
struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;

  friend bool operator==(const TokenLogprob&, const TokenLogprob&) = default;
};

// Logprobs are kept in flat lists, with this many entries for each position: the token that
// stands there, then the `num_top` likeliest, best first and lower ids first among equals.
constexpr int LogprobsPerPosition(int num_top) { return 1 + num_top; }

}  // namespace cistern
