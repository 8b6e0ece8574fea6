#pragma once

#include "common/status.h"
#include "scheduler/text/chat/chat_template.h"

namespace cistern {

// Turns a chat's `reasoning_effort` into the variables that a template reads. Immutable and
// thread-safe.
class ReasoningSwitch {
 public:
  explicit ReasoningSwitch(const ChatTemplate& chat_template);

  // Refuses an effort that the model cannot act on, unless it is optional.
  absl::Status Apply(Chat& chat, bool effort_is_optional) const;

 private:
  absl::Status CheckEffort(std::string_view effort) const;

  bool has_levels_ = false;  // The template reads `reasoning_effort` itself.
  bool reasons_ = false;     // It has a switch, or the model always reasons.
};

}  // namespace cistern
