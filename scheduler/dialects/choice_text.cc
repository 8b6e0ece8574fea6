#include "scheduler/dialects/choice_text.h"

namespace cistern {

ReplyCoroutine AddChoiceText(JsonWriter& json, ChoiceReader& reader, const ChoiceOutput& output,
                             std::optional<FinishEvent>& finish) {
  OutputEvents events = reader.Read(output);
  while (const std::optional<OutputEvent> event = events.Next()) {
    if (const auto* text = std::get_if<TextEvent>(&*event)) {
      co_yield AddToLongString(json, text->text);
    } else {
      finish = std::get<FinishEvent>(*event);  // Without reply rules there is no other kind.
    }
  }
}

}  // namespace cistern
