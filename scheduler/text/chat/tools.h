// The tools that a chat offers the model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scheduler/text/jinja/value.h"

namespace cistern {

inline constexpr int kMaxTools = 512;

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // A JSON Schema's text. Empty: it takes none.
  bool strict = false;     // Refuse the request unless all of the schema can be enforced.
  std::string field;       // The request's field that `parameters` came from, for errors.
  jinja::Value schema;     // `parameters`, as a template reads it. ChatBuilder fills it in.
};

enum class ToolChoice : uint8_t { kAuto, kNone, kRequired, kNamed };

struct ToolUse {
  // Whether the reply may have a call in it.
  bool allows_calls() const { return !tools.empty() && choice != ToolChoice::kNone; }

  std::vector<Tool> tools;
  ToolChoice choice = ToolChoice::kAuto;
  std::string chosen_name;  // For kNamed.
  bool parallel = true;     // Whether one reply may make several calls.

  // If not empty, only these may be called. The prompt still describes all of the tools.
  std::vector<std::string> allowed_names;
};

}  // namespace cistern
