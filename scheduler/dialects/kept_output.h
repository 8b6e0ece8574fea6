// For streams whose events repeat what came before, and which so keep each choice's output.
#pragma once

#include <cstdint>

#include "scheduler/engine/request/choice_output.h"
#include "scheduler/engine/request/valid_request.h"

namespace cistern {

// Adds `delta` to `kept`, which is its choice's output so far.
void KeepDelta(const ValidRequest& request, const Delta& delta, ChoiceOutput& kept);

// ReplyWriter::HeldBytesPerToken, for a stream that keeps every delta.
int64_t KeptBytesPerToken(const ValidRequest& request);

}  // namespace cistern
