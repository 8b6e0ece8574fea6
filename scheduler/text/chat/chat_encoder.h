#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/chat/chat_markers.h"
#include "scheduler/text/chat/chat_probe.h"
#include "scheduler/text/chat/chat_template.h"
#include "scheduler/text/chat/reasoning_switch.h"
#include "scheduler/text/chat/system_joiner.h"
#include "scheduler/text/chat/tool_adapter.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

// Turns a chat as clients send it into tokens. It gives the chat the form that the template
// expects, refuses a chat if the template would leave out part of it, and keeps a client's text
// from forging a turn. Immutable and thread-safe.
class ChatEncoder {
 public:
  struct Options {
    bool add_special_tokens = false;
    int64_t max_bytes = 0;  // Of the prompt. The heap used is at most ChatTemplate::WorkingBytes.
    int64_t max_tokens = 0;
    bool effort_is_optional = false;  // Accept a `reasoning_effort` that the template ignores.
  };

  // The template and the tokenizer must outlive it. `is_override` says that the operator chose the
  // template. If such a template never writes any message's text, that is assumed to be intended.
  ChatEncoder(const ChatTemplate& chat_template, const Tokenizer& tokenizer, bool is_override,
              ToolPrompt tool_prompt = ToolPrompt::kTemplate);

  // Whether Encode refuses a chat when the template leaves out one of its messages.
  bool checks_messages() const { return checks_messages_; }

  // Of each tool it reads only the name, the description and `schema`. A refusal is
  // INVALID_ARGUMENT. Also fails as ChatTemplate::Render and Tokenizer::Encode do.
  absl::StatusOr<std::vector<TokenId>> Encode(Chat chat, const Options& options) const;

 private:
  // A template, and what rendering small chats has shown about it.
  struct Probed {
    Probed(const ChatTemplate& probed, const Tokenizer& tokenizer,
           const ChatMarkers* plain = nullptr);

    const ChatTemplate& chat_template;
    CallForm call_form;
    ChatMarkers markers;
    bool checks_calls;
  };

  const Probed& TemplateFor(const Chat& chat) const;
  void Adapt(ChatMessage& message, CallForm call_form) const;
  absl::Status CheckVariables(const Chat& chat) const;
  absl::Status CheckNothingIsLost(const Chat& chat, const Probed& probed, bool has_tools,
                                  size_t num_joined, int64_t max_bytes, int64_t held_bytes) const;

  const Tokenizer& tokenizer_;
  Probed plain_;
  ToolAdapter tools_;
  ReasoningSwitch reasoning_;
  SystemJoiner system_;

  // The template behind the prelude that it needs for tools. Unset if it needs none.
  std::unique_ptr<const ChatTemplate> template_with_prelude_;
  std::optional<Probed> with_prelude_;

  std::set<std::string> variables_;    // Those that the template reads.
  bool drops_calls_ = false;           // Without the prelude.
  bool reads_only_reasoning_ = false;  // Of the three names that the field has.
  bool knows_developer_ = false;
  bool checks_messages_ = true;
};

}  // namespace cistern
