#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/chat/chat_template.h"
#include "scheduler/text/chat/tool_prompt.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

struct CallSyntax;
struct ReasoningSyntax;

// How one model writes reasoning and tool calls. Immutable and thread-safe.
class ReplyFormat {
 public:
  // Finds the format from the template, unless `options` name one. INVALID_ARGUMENT, with the
  // right names, if they name an unknown one. The tokenizer must outlive the result.
  static absl::StatusOr<std::shared_ptr<const ReplyFormat>> Find(
      const ChatTemplate& chat_template, const Tokenizer& tokenizer,
      const ChatTemplateOptions& options);

  ToolPrompt tool_prompt() const { return tool_prompt_; }

  // One more stop token for a reply that may make calls, such as Llama's <|eom_id|>.
  std::optional<TokenId> end_of_calls() const { return end_of_calls_; }

  // Warnings for start-up.
  const std::vector<std::string>& notices() const { return notices_; }

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const CallSyntax* calls() const { return calls_; }               // Null if they are not parsed.
  const ReasoningSyntax* reasoning() const { return reasoning_; }  // Null if it is not split off.

  // Whether the template has reasoning that the options leave in the answer.
  bool ignores_reasoning() const { return ignores_reasoning_; }

  // If a call needs no marker: the tokens that a reply cannot begin with and be sure to be text.
  const std::vector<TokenId>& bare_call_tokens() const { return bare_call_tokens_; }

 private:
  explicit ReplyFormat(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  absl::Status FindCalls(const ChatTemplate& chat_template, const std::string& parser);
  absl::Status FindReasoning(const ChatTemplate& chat_template, const std::string& parser);
  void FindCallTokens();

  const Tokenizer& tokenizer_;
  const CallSyntax* calls_ = nullptr;
  const ReasoningSyntax* reasoning_ = nullptr;
  bool ignores_reasoning_ = false;
  ToolPrompt tool_prompt_ = ToolPrompt::kTemplate;
  std::optional<TokenId> end_of_calls_;
  std::vector<TokenId> bare_call_tokens_;
  std::vector<std::string> notices_;
};

}  // namespace cistern
