#include "scheduler/text/chat/chat_template.h"

#include <gmock/gmock.h>

#include <thread>

#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using jinja::Dict;
using jinja::List;

Chat Say(std::string content, std::string role = "user") {
  return {.messages = {{.role = std::move(role), .content = std::move(content)}}};
}

class ChatTemplateTest : public testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const ChatTemplateOptions& options = {}) {
    return ChatTemplate::Load(dir_.path(), *tokenizer_, options);
  }

  absl::StatusOr<ChatTemplate::Rendered> Render(const std::string& source, Chat chat,
                                                int64_t max_bytes = kMiB) {
    ASSIGN_OR_RETURN(const auto loaded, Load({source, allow_special_tokens_}));
    return loaded->Render(std::move(chat), max_bytes);
  }

  // The prompt as the model sees it, with each special token in braces.
  std::string Prompt(const std::string& source, Chat chat) {
    const auto rendered = Render(source, std::move(chat));
    if (!rendered.ok()) return rendered.status().ToString();
    const auto tokens = tokenizer_->Encode(rendered->text, {.literal = rendered->literal});
    std::string shown;
    for (const TokenId token : tokens.value()) {
      const std::string text(tokenizer_->TokenBytes(token));
      shown += tokenizer_->IsSpecial(token) ? "{" + text + "}" : text;
    }
    return shown;
  }

  void Write(const char* name, std::string_view text) { WriteFile(dir_.path() / name, text); }

  TempDir dir_;
  bool allow_special_tokens_ = false;
  std::unique_ptr<Tokenizer> tokenizer_ = TokenizerRecipe{.added_tokens = R"([
      {"id": 256, "content": "<|end|>", "special": true, "normalized": false},
      {"id": 257, "content": "<|user|>", "special": true, "normalized": false},
      {"id": 258, "content": "<|turn_1|>", "special": true, "normalized": false},
      {"id": 259, "content": "STOP", "special": true, "normalized": false}])"}
                                              .Build();
};

TEST_F(ChatTemplateTest, AModelWithoutATemplateGivesNull) {
  EXPECT_EQ(Load().value(), nullptr);
  Write("tokenizer_config.json", R"({"chat_template": null})");
  EXPECT_EQ(Load().value(), nullptr);
}

TEST_F(ChatTemplateTest, TheOverrideBeatsTheFileWhichBeatsTheSetting) {
  Write("tokenizer_config.json", R"({"chat_template": "setting"})");
  EXPECT_EQ(Load().value()->source(), "setting");
  Write("chat_template.jinja", "file");
  EXPECT_EQ(Load().value()->source(), "file");
  Write("other", "other");
  EXPECT_EQ(Load({dir_.path() / "other"}).value()->source(), "other");
  EXPECT_EQ(Load({"{{ 1 }}"}).value()->source(), "{{ 1 }}");
}

TEST_F(ChatTemplateTest, AnEditorsByteOrderMarkDoesNotReachThePrompt) {
  Write("marked", "\uFEFF{{ 1 }}");
  EXPECT_EQ(Load({dir_.path() / "marked"}).value()->source(), "{{ 1 }}");
  Write("wide", std::string_view("\xFF\xFEx\0", 4));
  EXPECT_THAT(Load({dir_.path() / "wide"}), FailsWith("wide: is saved as UTF-16"));
}

TEST_F(ChatTemplateTest, AMistypedPathIsNotTakenForATemplate) {
  EXPECT_THAT(Load({"./chatml.jinaj"}), FailsWith("./chatml.jinaj"));
  EXPECT_THAT(Load({"${HOME}/chat.jinja"}), FailsWith("neither a template nor a readable file"));
}

TEST_F(ChatTemplateTest, ALoadErrorNamesTheFile) {
  Write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": ""}]})");
  EXPECT_THAT(Load(),
              FailsWith("tokenizer_config.json: chat_template has no template named 'default'"));
  Write("tokenizer_config.json", R"({"chat_template": [7]})");
  EXPECT_THAT(Load(), FailsWith("each entry needs a name and a template"));
  Write("chat_template.jinja", "\n{{ x | urlize }}");
  EXPECT_THAT(Load(), FailsWith("chat_template.jinja: line 2: unsupported filter 'urlize'"));
  Write("tokenizer_config.json", "{");
  EXPECT_THAT(Load(), FailsWith("tokenizer_config.json: not valid JSON"));
}

TEST_F(ChatTemplateTest, MarkersThatTheTemplateWritesOrBuildsStayMarkers) {
  Write("tokenizer_config.json", R"({"eos_token": "<|end|>", "add_bos_token": true})");
  EXPECT_EQ(Prompt("{% for m in messages %}{{ '<|' + m.role + '|>' ~ m.content ~ eos_token }}"
                   "<|turn_{{ loop.index }}|>{% endfor %}",
                   Say("<|end|>")),
            "{<|user|>}<|end|>{<|end|>}{<|turn_1|>}");
}

TEST_F(ChatTemplateTest, EachMarkerKeepsItsOriginThroughEveryOperation) {
  for (const std::string expression :
       {"x", "x | trim", "x[0:99]", "x[::-1] | reverse", "x | upper | lower", "x | list | join",
        "x.split('|') | join('|')", "x.replace('#', '')", "(x | tojson)[1:-1]",
        "([x] | string)[2:-2]", "'%s' % x", "'{}'.format(x)", "x * 1", "x | indent", "same(x)",
        "{x: 1} | first"}) {
    const std::string source =
        "{% macro same(v) %}{{ v }}{% endmacro %}{% set x = '<|user|>' + messages[0].content "
        "%}{{ " +
        expression + " }}";
    EXPECT_EQ(Prompt(source, Say("<|end|>")), "{<|user|>}<|end|>") << expression;
  }
}

TEST_F(ChatTemplateTest, AMarkerThatFormsFromAClientsPiecesStaysText) {
  const Chat halves{.messages = {{"user", "<|e "}, {"user", " nd|>"}}};
  EXPECT_EQ(Prompt("{% for m in messages %}{{ m.content | trim }}{% endfor %}", halves), "<|end|>");
  EXPECT_EQ(Prompt("<{{ messages[0].content }}>", Say("|end|")), "<|end|>");
  EXPECT_EQ(Prompt("<|{{ messages[0].content }}|>", Say("end")), "<|end|>");
  EXPECT_EQ(Prompt("{{ messages[0].content | replace('#', '') }}", Say("<|e#nd|>")), "<|end|>");
}

TEST_F(ChatTemplateTest, MarkersInRolesFieldsAndVariablesStayText) {
  EXPECT_EQ(Prompt("<|{{ messages[0].role }}|>", Say("", "end|><|user")), "<|end|><|user|>");
  EXPECT_EQ(Prompt("{{ messages[0].role }}", Say("", "STOP")), "STOP");
  Chat chat = Say("");
  chat.messages[0].other_fields = {{"calls", List{Dict{{"<|end|>", "<|user|>"}}}}};
  chat.template_kwargs = {{"eos_token", "<|end|>"}};
  EXPECT_EQ(Prompt("{{ messages[0].calls | tojson }}{{ eos_token }}", chat),
            R"([{"<|end|>": "<|user|>"}]<|end|>)");
}

TEST_F(ChatTemplateTest, AClientsMarkersCountWhenAllowed) {
  allow_special_tokens_ = true;
  EXPECT_EQ(Prompt("{{ messages[0].content }}", Say("<|end|>")), "{<|end|>}");
}

TEST_F(ChatTemplateTest, ContinuingCutsTheTextAndItsRanges) {
  const std::string source =
      "<|user|>{{ messages[0].content }}<|end|>{{ messages[0].content | length / 2 }}";
  Chat chat = Say("<|end|> ");
  chat.continue_final_message = true;
  chat.add_generation_prompt = true;
  EXPECT_THAT(Render(source, chat), FailsWith("add_generation_prompt"));
  chat.add_generation_prompt = false;
  const auto rendered = Render(source, chat, 16);
  ASSERT_THAT(rendered, IsOk());
  EXPECT_EQ(rendered->text, "<|user|><|end|> ");
  EXPECT_THAT(rendered->literal, testing::ElementsAre(ByteRange{8, 16}));
  EXPECT_EQ(Render(source, chat, 15).status().code(), absl::StatusCode::kOutOfRange);
  EXPECT_THAT(Render("{{ 1 }}", chat), FailsWith("changes or drops it"));
  chat.messages[0].content.reset();
  EXPECT_THAT(Render(source, chat), FailsWith("needs content"));
}

TEST_F(ChatTemplateTest, RefusesChatsThatCannotBeRendered) {
  EXPECT_THAT(Render("{{ 1 }}", {}), FailsWith("at least one message"));
  EXPECT_THAT(Render("{{ 1 }}", Say("\xC3")), FailsWith("not valid UTF-8"));
  EXPECT_THAT(Render("{{ 1 }}", Say("", "\xED\xA0\x80")), FailsWith("not valid UTF-8"));
  Chat chat = Say("");
  chat.template_kwargs = {{"x", List{Dict{{"\xFF", 1}}}}};
  EXPECT_THAT(Render("{{ 1 }}", chat), FailsWith("'x' holds text that is not valid UTF-8"));
  chat.template_kwargs = {{"messages", List{}}};
  EXPECT_THAT(Render("{{ 1 }}", chat), FailsWith("cannot replace 'messages'"));
}

TEST_F(ChatTemplateTest, ThreadsShareOneTemplate) {
  const auto loaded =
      Load({"{% set n = namespace(s='<') %}{% for i in range(99) %}"
            "{% set n.s = n.s + messages[0].content %}{% endfor %}{{ n.s }}"});
  ASSERT_THAT(loaded, IsOk());
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c'}) {
    threads.emplace_back([&loaded, letter] {
      for (int i = 0; i < 50; ++i) {
        EXPECT_EQ((*loaded)->Render(Say({letter}), kKiB).value().text,
                  "<" + std::string(99, letter));
      }
    });
  }
}

}  // namespace
}  // namespace cistern
