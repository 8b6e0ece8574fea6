// Holds Render to WorkingBytes, by counting what passes through operator new.
#include <gtest/gtest.h>

#include "scheduler/text/chat/chat_encoder.h"
#include "scheduler/text/chat/chat_template.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"
#include "tests/support/heap_use.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using absl::StatusCode;

constexpr int64_t kMaxBytes = 2 * kMiB + 256 * kKiB;
constexpr const char* kTurns =
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content | trim + '<|end|>' }}{% endfor "
    "%}";

void ExpectWithinBound(const std::string& source, int num_messages, int64_t content_bytes,
                       StatusCode expected) {
  SCOPED_TRACE(source);
  const TempDir dir;
  const auto tokenizer = TokenizerRecipe{}.Build();
  const auto loaded = ChatTemplate::Load(dir.path(), *tokenizer, {source}).value();
  const int64_t without_chat = Heap().live_bytes;
  int64_t used = 0;
  StatusCode code{};
  {
    Chat chat;
    chat.messages.assign(num_messages, {"user", std::string(content_bytes, 'a')});
    const int64_t before = Heap().peak_bytes = Heap().live_bytes;
    code = loaded->Render(std::move(chat), kMaxBytes).status().code();
    used = Heap().peak_bytes - before;
  }
  const int64_t leaked = Heap().live_bytes - without_chat;
  EXPECT_EQ(code, expected);
  EXPECT_LE(used, ChatTemplate::WorkingBytes(kMaxBytes));
  EXPECT_EQ(leaked, 0);
}

TEST(RenderMemory, HonestChatsOfAnyShapeFit) {
  ExpectWithinBound(kTurns, 1, kMaxBytes - 16, StatusCode::kOk);
  ExpectWithinBound(kTurns, 2, kMaxBytes / 2 - 16, StatusCode::kOk);
  ExpectWithinBound(kTurns, 5000, 420, StatusCode::kOk);
  ExpectWithinBound(
      "{% set n = namespace(s='') %}{% for m in messages %}"
      "{% set n.s = n.s + m.role + m.content %}{% endfor %}{{ n.s }}",
      5000, 420, StatusCode::kOk);
}

TEST(RenderMemory, TinyMessagesCountForWhatTheyTake) {
  ExpectWithinBound(kTurns, 16'000, 1, StatusCode::kOk);
  ExpectWithinBound(kTurns, 21'800, 1, StatusCode::kOutOfRange);
  ExpectWithinBound(kTurns, 100'000, 1, StatusCode::kOutOfRange);
}

TEST(RenderMemory, AChatsStandInAndMarkersCountToo) {
  const TempDir dir;
  const auto tokenizer = TokenizerRecipe{.added_tokens = R"([{"content": "<>"}])"}.Build();
  const std::string source =
      "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}<>";
  const auto loaded = ChatTemplate::Load(dir.path(), *tokenizer, {source}).value();
  const ChatEncoder encoder(*loaded, *tokenizer, /*is_override=*/false);
  const jinja::Value call = jinja::Dict{{"function", jinja::Dict{{"name", "f"}}}};
  std::string markers;
  for (int i = 0; i < 1000; ++i) markers += "<>a";
  const ChatMessage shapes[] = {{"user", "a"},
                                {"assistant", markers},
                                {"assistant", "", {{"tool_calls", jinja::List{call, call}}}}};
  for (const ChatMessage& message : shapes) {
    for (const int count : {500, 2000, 4000, 16'000}) {
      Chat chat;
      chat.messages.assign(count, message);
      const int64_t before = Heap().peak_bytes = Heap().live_bytes;
      const auto tokens =
          encoder.Encode(std::move(chat), {.max_bytes = kMaxBytes, .max_tokens = 1});
      EXPECT_EQ(tokens.status().code(), StatusCode::kOutOfRange);
      EXPECT_LE(Heap().peak_bytes - before, ChatTemplate::WorkingBytes(kMaxBytes)) << count;
    }
  }
}

TEST(RenderMemory, ToolsAndTheIdsAndNamesThatAreFilledInCountToo) {
  const TempDir dir;
  const auto tokenizer = TokenizerRecipe{}.Build();
  const std::string source =
      "{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
      "{{ call.function if call.id | length == 9 else raise_exception('') }}{% endfor %}"
      "{% endfor %}";
  const auto loaded = ChatTemplate::Load(dir.path(), *tokenizer, {source}).value();
  const jinja::Value call = jinja::Dict{{"id", "a"}, {"function", jinja::Dict{{"name", "f"}}}};
  for (const ToolPrompt prompt : {ToolPrompt::kTemplate, ToolPrompt::kHermesText}) {
    const ChatEncoder encoder(*loaded, *tokenizer, /*is_override=*/false, prompt);
    for (const int count : {100, 1000, 2000, 8000}) {
      Chat chat{.tool_use = {std::vector<Tool>(kMaxTools, {.name = "f"})}};
      chat.messages.assign(count, {"tool", "a", {{"tool_call_id", "a"}}});
      chat.messages[0] = {"assistant", "", {{"tool_calls", jinja::List(count, call)}}};
      const int64_t before = Heap().peak_bytes = Heap().live_bytes;
      const auto tokens =
          encoder.Encode(std::move(chat), {.max_bytes = kMaxBytes, .max_tokens = 1});
      EXPECT_EQ(tokens.status().code(), StatusCode::kOutOfRange);
      EXPECT_LE(Heap().peak_bytes - before, ChatTemplate::WorkingBytes(kMaxBytes)) << count;
    }
  }
}

TEST(RenderMemory, GreedyTemplatesAreStoppedWithinTheBound) {
  for (const char* expression :
       {"text | list", "text.split('a')", "text.replace('a', 'b' + text[0])", "[1] * 2 ** 40",
        "range(99999) | map('string') | list",
        "([text] * 99) | map('replace', 'b', 'c') | map('tojson') | list"}) {
    ExpectWithinBound(fmt::format("{{% set text = messages[0].content %}}{{{{ {} }}}}", expression),
                      1, kMiB, StatusCode::kOutOfRange);
  }
}

}  // namespace
}  // namespace cistern
