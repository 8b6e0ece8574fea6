// A chat is refused with a reason, or its prompt has one turn marker for each of its messages.
#pragma once

#include <algorithm>
#include <memory>
#include <string_view>

#include "common/check.h"
#include "scheduler/text/chat/chat_encoder.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"

namespace cistern {

inline constexpr const char* kChatTemplate = R"(
{%- for m in messages %}
  {%- if m.role == 'system' and loop.first %}{{ m.content }}
  {%- elif m.role == 'user' %}<u>{{ m.content | trim }}
  {%- elif m.role == 'tool' %}<t>{{ m.name }}{{ m.content }}
  {%- elif m.role == 'assistant' %}<a>{{ m.content.split('</think>')[-1] }}
    {%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}
    {%- endfor %}<end>
  {%- endif %}
{%- endfor %}{% if add_generation_prompt %}<a>{% endif %})";

struct ChatModel {
  std::unique_ptr<Tokenizer> tokenizer =
      TokenizerRecipe{.added_tokens = R"([{"content": "<end>", "special": true},
          {"content": "<u>"}, {"content": "<t>", "normalized": false}, {"content": "<a>"},
          {"content": "</think>"}])",
                      .normalizer = R"({"type": "Lowercase"})"}
          .Build();
  std::unique_ptr<ChatTemplate> chat_template =
      ChatTemplate::Load("/nonexistent", *tokenizer, {.override_template = kChatTemplate}).value();
  ChatEncoder encoder{*chat_template, *tokenizer, /*is_override=*/true};
  ChatEncoder tools_as_text{*chat_template, *tokenizer, true, ToolPrompt::kHermesText};
};

inline void CheckChat(const Chat& chat) {
  static const ChatModel model;
  const bool has_tools = !chat.tool_use.tools.empty();
  const ChatEncoder& encoder = has_tools ? model.tools_as_text : model.encoder;
  const auto tokens = encoder.Encode(chat, {.max_bytes = 4 * kKiB, .max_tokens = 4 * kKiB});
  if (!tokens.ok()) {
    CISTERN_CHECK(absl::IsInvalidArgument(tokens.status()) || absl::IsOutOfRange(tokens.status()));
    return;
  }
  const auto has_one_for_each = [&](std::string_view marker, std::string_view role) {
    return std::ranges::count(*tokens, *model.tokenizer->FindToken(marker)) ==
           std::ranges::count(chat.messages, role, &ChatMessage::role);
  };
  // A continued prompt is cut where a tag comes out, which may be in an earlier message.
  if (chat.continue_final_message) return;
  CISTERN_CHECK(has_one_for_each("<end>", "assistant"));
  if (has_tools) {  // Results have become a user's text.
    CISTERN_CHECK(std::ranges::count(*tokens, *model.tokenizer->FindToken("<t>")) == 0);
    return;
  }
  CISTERN_CHECK(has_one_for_each("<u>", "user"));
  CISTERN_CHECK(has_one_for_each("<t>", "tool"));
}

}  // namespace cistern
