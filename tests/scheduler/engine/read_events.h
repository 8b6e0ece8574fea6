#pragma once

#include <optional>
#include <string>
#include <variant>

#include "scheduler/engine/request/choice_reader.h"

namespace cistern {

struct EventsRead {
  std::string text;
  std::optional<FinishEvent> finish;
};

inline EventsRead ReadEvents(ChoiceReader& reader, const ChoiceOutput& output) {
  EventsRead read;
  const EventHandlers handlers{[&](const TextEvent& event) { read.text += event.text; },
                               [&](const FinishEvent& event) { read.finish = event; }};
  OutputEvents events = reader.Read(output);
  while (const std::optional<OutputEvent> event = events.Next()) std::visit(handlers, *event);
  return read;
}

}  // namespace cistern
