// The three shapes that logprobs take in OpenAI's and vLLM's replies.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/utf8.h"
#include "scheduler/dialects/reply_parts.h"

namespace cistern {

// Counts the characters of a choice's text as its tokens go by, for `text_offset`.
class TextCursor {
 public:
  int64_t offset() const { return offset_; }

  void Advance(std::string_view bytes);

  // Moves to the end of `text`, wherever the tokens had led.
  void MoveToEndOf(std::string_view text);

 private:
  Utf8Stream utf8_;
  int64_t offset_ = 0;
};

// A completion's four parallel lists. With `echo` they begin with the prompt's tokens.
ReplyCoroutine WriteCompletionLogprobs(const ReplyContext& reply, int choice, bool echo,
                                       const ChoiceOutput& output, TextCursor& cursor);

ReplyCoroutine WriteChatLogprobs(const ReplyContext& reply, const ChoiceOutput& output);

// vLLM's `prompt_logprobs`: for each position, an object whose keys are token ids.
ReplyCoroutine WritePromptLogprobs(const ReplyContext& reply, int choice);

}  // namespace cistern
