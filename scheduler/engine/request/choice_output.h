// What the engine produces for a choice: tokens and numbers. ChoiceReader makes the text.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/sampling_params.h"

namespace cistern {

// Only a ChoiceReader gives kToolCalls, in place of kStop, as only it knows what the tokens say.
enum class FinishReason : uint8_t { kStop, kLength, kAbort, kToolCalls };

constexpr std::string_view NameOf(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return "stop";
    case FinishReason::kLength:
      return "length";
    case FinishReason::kToolCalls:
      return "tool_calls";
    case FinishReason::kAbort:
      break;
  }
  return "abort";
}

// How a choice ended.
struct Finish {
  FinishReason reason = FinishReason::kStop;
  std::optional<TokenId> stop_token;  // Set if its last token ended it.
  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;  // Of the prompt, when the first of its choices was first admitted.
  int num_generated_tokens = 0;
};

// All of a choice's output, or the next part of it.
struct ChoiceOutput {
  std::vector<TokenId> tokens;
  std::vector<TokenLogprob> logprobs;  // ValidRequest::logprobs_per_token() for each token.
  std::optional<Finish> finish;        // Set in the last part.
};

// The next part of a stream.
struct Delta : ChoiceOutput {
  int choice = 0;
};

// A delta has at most this many tokens.
inline constexpr int kMaxDeltaTokens = 8;

}  // namespace cistern
