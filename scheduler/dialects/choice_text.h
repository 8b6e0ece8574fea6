#pragma once

#include <optional>

#include "scheduler/engine/request/choice_reader.h"
#include "scheduler/json/writer.h"

namespace cistern {

// For a reply that gives a choice as one string. Adds the text of `output` to the open string, and
// sets `finish` if the choice has ended.
ReplyCoroutine AddChoiceText(JsonWriter& json, ChoiceReader& reader, const ChoiceOutput& output,
                             std::optional<FinishEvent>& finish);

}  // namespace cistern
