#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/chat/chat_template.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

struct ReplySyntax;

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
};

// How one model writes reasoning and tool calls. Immutable and thread-safe.
class ReplyFormat {
 public:
  // Finds the format from the template, unless `options` name one. INVALID_ARGUMENT, with the
  // right names, if they name an unknown one. The tokenizer must outlive the result.
  static absl::StatusOr<std::shared_ptr<const ReplyFormat>> Find(
      const ChatTemplate& chat_template, const Tokenizer& tokenizer,
      const ChatTemplateOptions& options);

  ~ReplyFormat();

  ToolPrompt tool_prompt() const { return tool_prompt_; }

  // One more stop token for a reply that may make calls, such as Llama's <|eom_id|>.
  std::optional<TokenId> end_of_calls() const { return end_of_calls_; }

  // Warnings for start-up.
  const std::vector<std::string>& notices() const { return notices_; }

  const ReplySyntax& syntax() const { return *syntax_; }

 private:
  ReplyFormat();

  std::unique_ptr<const ReplySyntax> syntax_;
  ToolPrompt tool_prompt_ = ToolPrompt::kTemplate;
  std::optional<TokenId> end_of_calls_;
  std::vector<std::string> notices_;
};

}  // namespace cistern
