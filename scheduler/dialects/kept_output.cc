#include "scheduler/dialects/kept_output.h"

#include <algorithm>
#include <bit>
#include <cstddef>

namespace cistern {

// RequestCharge covers a power of two of tokens, or max_tokens, so this room is never more.
void KeepDelta(const ValidRequest& request, const Delta& delta, ChoiceOutput& kept) {
  const size_t room = std::min<size_t>(std::bit_ceil(kept.tokens.size() + delta.tokens.size()),
                                       request.TaskOf(delta.choice).max_tokens);
  kept.tokens.reserve(room);
  kept.logprobs.reserve(room * request.logprobs_per_token());
  kept.tokens.insert(kept.tokens.end(), delta.tokens.begin(), delta.tokens.end());
  kept.logprobs.insert(kept.logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
  kept.finish = delta.finish;
}

// One choice at a time also holds the buffer that it has outgrown, and they all share that cost.
int64_t KeptBytesPerToken(const ValidRequest& request) {
  const int64_t bytes =
      int64_t{sizeof(TokenId)} + request.logprobs_per_token() * int64_t{sizeof(TokenLogprob)};
  return bytes + (bytes + request.num_choices() - 1) / request.num_choices();
}

}  // namespace cistern
