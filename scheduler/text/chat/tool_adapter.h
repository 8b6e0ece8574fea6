#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scheduler/text/chat/chat_probe.h"
#include "scheduler/text/chat/chat_template.h"
#include "scheduler/text/chat/tool_prompt.h"

namespace cistern {

// Gives a chat's tools, calls and results the form that one template needs. It finds out what that
// is by rendering small chats. Immutable and thread-safe.
class ToolAdapter {
 public:
  // The template must outlive it.
  ToolAdapter(const ChatTemplate& chat_template, ToolPrompt tool_prompt, CallForm call_form);

  // What must run before the template for a chat with tools: see tool_preludes.h. Empty if the
  // template writes everything itself.
  const std::string& prelude() const { return prelude_; }

  // The most heap that Adapt adds to the chat.
  int64_t AddedBytes(const Chat& chat) const;

  // Moves the chat's tools into its template_kwargs, and completes its calls and results.
  // `max_bytes` is as for ChatTemplate::Render.
  void Adapt(Chat& chat, int64_t max_bytes) const;

  // Replaces the tools that Adapt gave to a chat by one with this name.
  void UseOneTool(Chat& chat, std::string name) const;

 private:
  bool uses_template() const {
    return tool_prompt_ == ToolPrompt::kTemplate ||
           tool_prompt_ == ToolPrompt::kTemplateWithoutCalls;
  }
  const char* variable() const;
  jinja::Value Describe(Tool tool) const;
  std::string Render(Chat chat, Tool tool) const;
  std::string FindPrelude() const;

  const ChatTemplate& template_;
  ToolPrompt tool_prompt_;
  CallForm call_form_;
  bool needs_every_field_ = false;  // Fails on a tool that has no description or parameters.
  bool needs_short_ids_ = false;
  std::string prelude_;
};

}  // namespace cistern
