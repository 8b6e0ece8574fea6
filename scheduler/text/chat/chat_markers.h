#pragma once

#include <absl/functional/function_ref.h>

#include <set>

#include "common/ids.h"
#include "scheduler/text/chat/chat_probe.h"
#include "scheduler/text/chat/chat_template.h"
#include "scheduler/text/tokenizer/marker_set.h"

namespace cistern {

// The added tokens that a template writes and that the tokenizer does not flag as special, such as
// DeepSeek's role markers and Qwen3's <think>. Immutable and thread-safe.
class ChatMarkers {
 public:
  // The tokenizer must outlive the result. For a template with a prelude, `plain` has the markers
  // of the template alone: the model knows those too, although the prelude may avoid them.
  static ChatMarkers Find(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                          CallForm call_form, const ChatMarkers* plain = nullptr);

  const tokenizer::MarkerSet& all() const { return all_; }

  // Visits, in order, the markers in a message's text that stay tokens: in an assistant's or a
  // system message, those that do not start another speaker's turn. Other messages have none.
  void ForEachOwn(const ChatMessage& message, absl::FunctionRef<void(ByteRange)> visit) const;

 private:
  explicit ChatMarkers(tokenizer::MarkerSet all) : all_(std::move(all)) {}

  tokenizer::MarkerSet all_;
  std::set<TokenId> before_reply_;   // Written between a user's text and the assistant's.
  std::set<TokenId> before_others_;  // Written before the text of a user, a tool or the system.
};

}  // namespace cistern
