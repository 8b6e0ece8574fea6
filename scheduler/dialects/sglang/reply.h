// The replies of /generate.
#pragma once

#include <cstdint>

#include "scheduler/dialects/reply_parts.h"

namespace cistern {

// For a request that has ended OK.
ReplyCoroutine WriteSglangReply(const ReplyContext& reply);

// An event for each delta as it comes. As in SGLang, each repeats all of its choice so far.
ReplyCoroutine WriteSglangStream(const ReplyContext& reply);

// SGLang lists the token at `logprob_start_len`, but scores only those after it. The start is moved
// once the validator has passed it, so that a refusal quotes the client's own number.
void SkipFirstListedScore(const ReplyFormat& format, ValidRequest& request);

// What WriteSglangStream holds for the request's choices.
int64_t SglangStreamBytes(const ValidRequest& request);

}  // namespace cistern
