#include "scheduler/dialects/server_events.h"

#include <utility>

#include "scheduler/dialects/http_error.h"

namespace cistern {

ReplyCoroutine WriteLastServerEvents(JsonWriter& json, const absl::Status& ending) {
  if (!ending.ok()) {
    BeginServerEvent(json);
    ReplyCoroutine error = WriteError(json, ToHttpError(ending));
    co_yield std::move(error);
    EndServerEvent(json);
  }
  json.Raw("data: [DONE]\n\n");
}

}  // namespace cistern
