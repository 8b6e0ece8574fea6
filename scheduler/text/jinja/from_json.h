#pragma once

#include <nlohmann/json_fwd.hpp>

#include "scheduler/text/jinja/value.h"

namespace cistern::jinja {

// Converts JSON to a value. Safe on a document of any depth: see kMaxValueDepth. Integers over 63
// bits become floats.
Value FromJson(const nlohmann::ordered_json& json);

}  // namespace cistern::jinja
