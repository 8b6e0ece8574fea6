#pragma once

#include <cstdint>

namespace cistern {

// How a prompt must tell the model of its tools.
enum class ToolPrompt : uint8_t {
  // The template does: it takes `tools`, `tool_calls` and messages of the role `tool`.
  kTemplate,

  // The template cannot, or does so in a form that is not known here. Tools, calls and results
  // must be written into the messages' text in Hermes's format, and `tools` must not be passed.
  kHermesText,

  // As Phi-4-mini's template wants: the system message's field `tools` is a JSON list's text.
  // Calls must be written as <|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>.
  kSystemField,

  // As Granite 3's template wants: it takes `tools` and results, but leaves out `tool_calls`.
  // Calls must be written as <|tool_call|>[{"name": ..., "arguments": ...}].
  kTemplateWithoutCalls,
};

}  // namespace cistern
