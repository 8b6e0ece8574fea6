// The objects that a whole reply and a stream's events share: a response, its items, and their
// content.
#pragma once

#include <ctime>
#include <string>
#include <string_view>

#include "scheduler/dialects/dialect.h"
#include "scheduler/dialects/reply_items.h"

namespace cistern::responses {

// What a response says that does not come from the engine.
struct Envelope {
  std::time_t created = std::time(nullptr);
  std::string settings;  // The request's fields that it repeats, as JSON with a comma after each.
};

// A response that has no output yet.
ReplyCoroutine WriteEmptyResponse(const ReplyContext& reply, const Envelope& envelope);

// A response that has ended, and all of its items. It has failed unless `ending` is OK.
ReplyCoroutine WriteResponse(const ReplyContext& reply, const Envelope& envelope, ItemReader& items,
                             const absl::Status& ending);

// "completed", "incomplete" or "failed", once all of the items have been read.
std::string_view StatusOf(const ItemReader& items, const absl::Status& ending);

void WriteItemId(const ReplyContext& reply, const ReplyItem& item);

// An item that has just begun, without its text.
void WriteEmptyItem(const ReplyContext& reply, const ReplyItem& item);
void WriteEmptyContent(JsonWriter& json, const ReplyItem& item);

// These read the item that has just begun to its end. A call has no content.
ReplyCoroutine WriteItem(const ReplyContext& reply, ItemReader& items);
ReplyCoroutine WriteContent(JsonWriter& json, ItemReader& items);

}  // namespace cistern::responses
