// Writes a reply from the events of its choices.
#pragma once

#include <optional>
#include <variant>

#include "scheduler/engine/request/choice_reader.h"
#include "scheduler/json/writer.h"

namespace cistern {

// Runs the coroutine that `handlers` returns for each event of `output`. The event lasts until its
// coroutine is done. A handler with nothing to write returns `ReplyCoroutine()`.
template <typename Handlers>
ReplyCoroutine WriteEvents(JsonWriter& json, ChoiceReader& reader, const ChoiceOutput& output,
                           Handlers handlers) {
  // Handlers may write nothing for a long time, and other connections wait for this thread.
  constexpr int kEventsPerTurn = 256;
  OutputEvents events = reader.Read(output);
  for (int count = 1; const std::optional<OutputEvent> event = events.Next(); ++count) {
    if (json.full() || count % kEventsPerTurn == 0) co_yield Progress::kMore;
    co_yield std::visit(handlers, *event);
  }
}

// For a whole reply that lists a choice's parts in another order than the model wrote them. Each
// pass reads the choice from its start and gets the same events, so no part has to be held.
template <typename Handlers>
ReplyCoroutine WritePass(JsonWriter& json, const ValidRequest& request, int choice,
                         const ChoiceOutput& output, Handlers handlers) {
  ChoiceReader reader(request, choice);
  co_yield WriteEvents(json, reader, output, handlers);
}

// The last handler of a pass that writes only some kinds of event. Give one pass of each reply a
// handler for every kind instead, so that a new kind cannot be forgotten.
inline constexpr auto kSkipOtherEvents = [](const auto& /*event*/) { return ReplyCoroutine(); };

// For a request with no reply_rules(), whose choice is one string. Adds the text of `output` to the
// open string, and sets `finish` if the choice has ended.
ReplyCoroutine AddChoiceText(JsonWriter& json, ChoiceReader& reader, const ChoiceOutput& output,
                             std::optional<FinishEvent>& finish);

}  // namespace cistern
