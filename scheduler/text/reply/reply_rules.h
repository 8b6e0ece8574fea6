#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scheduler/text/reply/parameter_types.h"
#include "scheduler/text/reply/syntax.h"

namespace cistern {

// Where the prompt leaves the reasoning.
enum class Thinking : uint8_t {
  kOver,      // The reply has none.
  kPossible,  // The reply may open it.
  kOpened,    // The prompt ends by opening it.
  kUnderway,  // The prompt ends in the middle of it.
};

// How one request's replies are split into reasoning, an answer and calls. Its choices share it.
class ReplyRules {
 public:
  int64_t memory_bytes() const {
    size_t bytes = sizeof(*this) + tool_names.capacity() * sizeof(std::string);
    for (const std::string& name : tool_names) bytes += name.capacity();
    return static_cast<int64_t>(bytes) + parameter_types.memory_bytes();
  }

  Thinking thinking = Thinking::kOver;
  const ReasoningSyntax* reasoning = nullptr;  // Null if the thinking is over.

  const CallSyntax* calls = nullptr;    // Null if the reply can have none.
  std::vector<std::string> tool_names;  // Those that may be called, sorted.
  ParameterTypes parameter_types;       // Only for the XML style.

  // The reply has either calls or an answer under a constraint. So every byte of an answer counts,
  // and a marker within it is text.
  bool is_constrained = false;
};

}  // namespace cistern
