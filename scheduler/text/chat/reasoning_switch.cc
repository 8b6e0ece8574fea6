#include "scheduler/text/chat/reasoning_switch.h"

#include <algorithm>
#include <array>

#include "common/field_error.h"

namespace cistern {
namespace {

constexpr std::array<std::string_view, 6> kLevels = {"minimal", "low",   "medium",
                                                     "high",    "xhigh", "max"};

}  // namespace

ReasoningSwitch::ReasoningSwitch(const ChatTemplate& chat_template) {
  const jinja::Template::Words words = chat_template.Words();
  const auto has_tag = [](std::string_view literal) {
    return literal.find("think>") != std::string_view::npos ||
           literal.find("[THINK]") != std::string_view::npos;
  };
  has_levels_ = words.variables.contains("reasoning_effort");
  reasons_ = words.variables.contains("enable_thinking") || words.variables.contains("thinking") ||
             std::ranges::any_of(words.literals, has_tag);
}

absl::Status ReasoningSwitch::CheckEffort(std::string_view effort) const {
  if (effort.empty() || effort == "none" || has_levels_) return absl::OkStatus();
  if (!reasons_) {
    return FieldError("reasoning_effort",
                      R"(can only be "none", as the model's chat template has no such setting)");
  }
  if (std::ranges::count(kLevels, effort) > 0) return absl::OkStatus();
  return FieldError("reasoning_effort",
                    "must be one of none, minimal, low, medium, high, xhigh and max");
}

absl::Status ReasoningSwitch::Apply(Chat& chat, bool effort_is_optional) const {
  if (const absl::Status status = CheckEffort(chat.reasoning_effort); !status.ok()) {
    if (!effort_is_optional && !chat.effort_is_hint) return status;
    chat.reasoning_effort.clear();
  }
  if (chat.reasoning_effort.empty() && !chat.asks_to_reason) return absl::OkStatus();

  // The client's own chat_template_kwargs come first, and so win.
  const bool is_on = chat.reasoning_effort != "none";
  jinja::Dict& kwargs = chat.template_kwargs;
  kwargs.reserve(kwargs.size() + 3);
  if (!chat.reasoning_effort.empty())
    kwargs.emplace_back("reasoning_effort", chat.reasoning_effort);
  kwargs.emplace_back("enable_thinking", is_on);
  kwargs.emplace_back("thinking", is_on);  // DeepSeek's and Granite's name for it.
  return absl::OkStatus();
}

}  // namespace cistern
