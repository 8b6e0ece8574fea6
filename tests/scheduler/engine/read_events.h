#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "scheduler/engine/request/choice_reader.h"

namespace cistern {

struct EventsRead {
  std::string text;
  std::string reasoning;
  std::string calls;  // Each as "[index name]", and then its arguments.
  std::vector<std::string> call_ids;
  std::optional<FinishEvent> finish;
};

// Adds to what has been `read` of the choice.
inline EventsRead ReadEvents(ChoiceReader& reader, const ChoiceOutput& output,
                             EventsRead read = {}) {
  const EventHandlers handlers{[&](const TextEvent& event) { read.text += event.text; },
                               [&](const ReasoningEvent& event) { read.reasoning += event.text; },
                               [&](const ToolCallEvent& event) {
                                 read.calls += fmt::format("[{} {}]", event.index, event.name);
                                 read.call_ids.emplace_back(event.id);
                               },
                               [&](const ToolArgumentsEvent& event) { read.calls += event.text; },
                               [&](const FinishEvent& event) { read.finish = event; }};
  OutputEvents events = reader.Read(output);
  while (const std::optional<OutputEvent> event = events.Next()) std::visit(handlers, *event);
  return read;
}

}  // namespace cistern
