#include "scheduler/text/chat/system_joiner.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "scheduler/text/chat/chat_probe.h"

namespace cistern {
namespace {

constexpr std::array<std::string_view, 2> kRoles = {"system", "developer"};
constexpr std::string_view kSeparator = "\n\n";

}  // namespace

SystemJoiner::SystemJoiner(const ChatTemplate& chat_template) {
  // A template that fails even on this may need a variable, so the pairs would show nothing.
  if (!HasTag(RenderRoles(chat_template, {"user"}), 0)) return;
  for (const std::string_view first : kRoles) {
    for (const std::string_view second : kRoles) {
      const std::string prompt = RenderRoles(chat_template, {first, second, "user"});
      if (!HasTag(prompt, 0) || !HasTag(prompt, 1)) lost_pairs_.emplace(first, second);
    }
  }
}

size_t SystemJoiner::Join(std::vector<ChatMessage>& messages) const {
  // A later message's other fields would be lost.
  const auto can_join = [&](const ChatMessage& message) {
    return std::ranges::count(kRoles, message.role) > 0 && message.content &&
           (&message == messages.data() || message.other_fields.empty());
  };
  const std::span leading(messages.begin(), std::ranges::find_if_not(messages, can_join));
  const auto is_lost = [&](const ChatMessage& first, const ChatMessage& second) {
    return lost_pairs_.contains({first.role, second.role});
  };
  if (std::ranges::adjacent_find(leading, is_lost) == leading.end()) return 0;

  size_t size = 0;
  for (const ChatMessage& message : leading) size += message.content->size() + kSeparator.size();
  std::string text;
  text.reserve(size);
  for (const ChatMessage& message : leading) {
    if (!text.empty() && !message.content->empty()) text += kSeparator;
    text += *message.content;
  }
  messages.front().content = std::move(text);
  messages.erase(messages.begin() + 1, messages.begin() + std::ssize(leading));
  return leading.size() - 1;
}

}  // namespace cistern
