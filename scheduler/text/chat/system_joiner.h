#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/text/chat/chat_template.h"

namespace cistern {

// Agents begin a chat with several system or developer messages, and many templates take only one.
// For those it makes one of them. Immutable and thread-safe.
class SystemJoiner {
 public:
  explicit SystemJoiner(const ChatTemplate& chat_template);

  // Returns how many messages it has added to the first, and removed. While it runs, it holds one
  // more copy of their text.
  size_t Join(std::vector<ChatMessage>& messages) const;

 private:
  // Pairs of roles of which the template refuses or drops one, if they begin a chat.
  std::set<std::pair<std::string, std::string>> lost_pairs_;
};

}  // namespace cistern
