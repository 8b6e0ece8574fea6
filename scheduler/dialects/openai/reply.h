// The replies of /v1/completions and /v1/chat/completions.
#pragma once

#include <cstdint>

#include "scheduler/dialects/reply_parts.h"

namespace cistern {

struct Usage {
  // A prompt counts once, however many choices it has.
  void Add(const ValidRequest& request, int choice, const Finish& finish) {
    num_generated_tokens += finish.num_generated_tokens;
    if (choice % request.choices_per_prompt() != 0) return;
    num_prompt_tokens += finish.num_prompt_tokens;
    num_cached_tokens += finish.num_cached_tokens;
  }

  int64_t num_prompt_tokens = 0;
  int64_t num_cached_tokens = 0;
  int64_t num_generated_tokens = 0;
};

// These two are for a whole reply that has ended OK.
Usage UsageOf(const Generation& generation);
ReplyCoroutine WriteOpenAiReply(const ReplyContext& reply);

// An event for each delta as it comes, to the request's ending.
ReplyCoroutine WriteOpenAiStream(const ReplyContext& reply);

// What WriteOpenAiStream holds for the request's choices.
int64_t OpenAiStreamBytes(const ValidRequest& request);

}  // namespace cistern
