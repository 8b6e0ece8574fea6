#include "scheduler/dialects/choice_text.h"

#include <variant>

namespace cistern {

ReplyCoroutine AddChoiceText(JsonWriter& json, ChoiceReader& reader, const ChoiceOutput& output,
                             std::optional<FinishEvent>& finish) {
  const EventHandlers handlers{
      [&](const TextEvent& event) { return AddToLongString(json, event.text); },
      [&](const ReasoningEvent&) { return ReplyCoroutine(); },
      [&](const ToolCallEvent&) { return ReplyCoroutine(); },
      [&](const ToolArgumentsEvent&) { return ReplyCoroutine(); },
      [&](const FinishEvent& event) {
        finish = event;
        return ReplyCoroutine();
      }};
  OutputEvents events = reader.Read(output);
  while (const std::optional<OutputEvent> event = events.Next()) {
    co_yield std::visit(handlers, *event);
  }
}

}  // namespace cistern
