// Server-sent events, as OpenAI and SGLang frame them: each holds one JSON value.
#pragma once

#include "common/status.h"
#include "scheduler/json/writer.h"

namespace cistern {

inline void BeginServerEvent(JsonWriter& json) { json.Raw("data: "); }
inline void EndServerEvent(JsonWriter& json) { json.Raw("\n\n"); }

// An event with the error, if the request has failed, and then `[DONE]`.
ReplyCoroutine WriteLastServerEvents(JsonWriter& json, const absl::Status& ending);

}  // namespace cistern
