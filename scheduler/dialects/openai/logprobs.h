// The three shapes that logprobs take in OpenAI's and vLLM's replies.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/utf8.h"
#include "scheduler/dialects/dialect.h"
#include "scheduler/dialects/openai/reply_options.h"

namespace cistern::openai {

// Counts the characters of a choice's text as its tokens go by, for `text_offset`.
class TextCursor {
 public:
  int64_t offset() const { return offset_; }

  void Advance(std::string_view bytes);

  // Moves to the end of `text`, whatever the tokens so far added up to.
  void MoveToEndOf(std::string_view text);

 private:
  Utf8Stream utf8_;
  int64_t offset_ = 0;
};

// A completion's four parallel lists. If `echo` is set they begin with the prompt's tokens. It is
// the prompt as it was sent, or empty if that was as ids.
ReplyCoroutine WriteCompletionLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                                       int choice, std::optional<std::string_view> echo,
                                       const ChoiceOutput& output, TextCursor& cursor);

ReplyCoroutine WriteChatLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                                 const ChoiceOutput& output);

// vLLM's `prompt_logprobs`: for each position, an object whose keys are token ids.
ReplyCoroutine WritePromptLogprobs(const ReplyContext& reply, const ReplyOptions& options,
                                   int choice);

}  // namespace cistern::openai
