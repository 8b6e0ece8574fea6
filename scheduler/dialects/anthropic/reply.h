#pragma once

#include <cstdint>
#include <memory>

#include "scheduler/dialects/dialect.h"

namespace cistern::anthropic {

// What a request asks of its reply, that the engine need not know.
struct ReplyOptions {
  int64_t max_tokens = 0;  // As it was asked for, which may be more than the context has room for.
  bool omits_thinking = false;
};

std::unique_ptr<ReplyWriter> MakeWriter(const ReplyOptions& options);

// Anthropic's error object.
ReplyCoroutine WriteError(JsonWriter& json, HttpError error);

}  // namespace cistern::anthropic
