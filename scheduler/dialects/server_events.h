// Server-sent events, which each hold one JSON value.
#pragma once

#include <string_view>

#include "common/status.h"
#include "scheduler/json/writer.h"

namespace cistern {

inline void BeginServerEvent(JsonWriter& json) { json.Raw("data: "); }
inline void EndServerEvent(JsonWriter& json) { json.Raw("\n\n"); }

// For APIs that name their events. Also opens the event's object, whose `type` is that name.
inline JsonWriter& BeginTypedEvent(JsonWriter& json, std::string_view type) {
  BeginServerEvent(json.Raw("event: ").Raw(type).Raw("\n"));
  return json.BeginObject().Key("type").String(type);
}

// How OpenAI's completions and SGLang end a stream: an event with the error, if the request has
// failed, and then `[DONE]`.
ReplyCoroutine WriteLastServerEvents(JsonWriter& json, const absl::Status& ending);

}  // namespace cistern
