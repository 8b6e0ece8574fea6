#include "scheduler/text/reply/reply_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/field_error.h"
#include "scheduler/text/reply/reply_format.h"
#include "scheduler/text/reply/reply_rules.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"
#include "tests/support/heap_use.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using ::testing::HasSubstr;

constexpr const char* kPlain = "{{ messages[0].content }}";
constexpr const char* kThinks = "{{ messages[0].content }}<think>";
constexpr const char* kShowsTools = "{{ messages[0].content }}{{ tools }}";

class ReplyPlanTest : public testing::Test {
 protected:
  absl::StatusOr<std::shared_ptr<const ReplyFormat>> Find(
      const ChatTemplateOptions& options) const {
    const auto chat_template = ChatTemplate::Load(dir_.path(), *tokenizer_, options).value();
    return ReplyFormat::Find(*chat_template, *tokenizer_, options);
  }

  static ToolUse OneTool(std::string schema = "{}") {
    return {.tools = {{.name = "f", .parameters = std::move(schema), .field = "schema"}}};
  }

  TempDir dir_;
  std::unique_ptr<Tokenizer> tokenizer_ =
      TokenizerRecipe{.merges = {{">", "\n"}, {"a", "<"}},
                      .added_tokens = R"([{"content": "<turn>", "special": true}])"}
          .Build();
};

TEST_F(ReplyPlanTest, AnUnknownFormatGetsHermessWithANoticeUnlessAFlagNamesOne) {
  EXPECT_EQ(Find({kPlain}).value()->tool_prompt(), ToolPrompt::kHermesText);
  EXPECT_TRUE(Find({kPlain}).value()->notices().empty());
  EXPECT_EQ(Find({kShowsTools}).value()->tool_prompt(), ToolPrompt::kHermesText);
  EXPECT_EQ(Find({kShowsTools}).value()->notices().size(), 1);

  const auto named = Find({.override_template = kShowsTools, .tool_call_parser = "qwen3_coder"});
  EXPECT_EQ(named.value()->tool_prompt(), ToolPrompt::kTemplate);
  EXPECT_EQ(named.value()->calls()->style, ArgumentStyle::kXml);
}

TEST_F(ReplyPlanTest, AFlagThatCannotBeFollowedSaysWhy) {
  const auto error_of = [&](ChatTemplateOptions options) {
    options.override_template = kPlain;
    return std::string(MessageOf(Find(options).status()));
  };
  EXPECT_THAT(error_of({.tool_call_parser = "hermez"}), HasSubstr("hermes, llama3_json, mistral"));
  EXPECT_THAT(error_of({.reasoning_parser = ""}), HasSubstr("deepseek_r1, gemma4"));
  EXPECT_THAT(error_of({.tool_call_parser = "mistral"}), HasSubstr("--chat-template"));
}

TEST_F(ReplyPlanTest, TheEndOfThePromptSaysWhereTheThinkingIs) {
  const auto format = Find({kThinks}).value();
  const std::tuple<std::string, bool, Thinking> cases[] = {
      {"<think>a<turn>", false, Thinking::kPossible},
      {"<think>a", false, Thinking::kPossible},
      {"a<think>\n\n", false, Thinking::kOpened},
      {"<think>\n\n</think>\n\n", false, Thinking::kOver},
      {"<turn><think>It is a long thought", true, Thinking::kUnderway},
      {"<turn><think>a</think>It is a long answer", true, Thinking::kOver},
      {"<think><turn>It is", true, Thinking::kOver}};
  for (const auto& [text, continues, thinking] : cases) {
    const std::vector<TokenId> prompt = tokenizer_->Encode(text).value();
    const ReplyPlan plan = PlanReply({format.get(), prompt, continues}).value();
    EXPECT_EQ(plan.rules != nullptr ? plan.rules->thinking : Thinking::kOver, thinking) << text;
    EXPECT_EQ(plan.grammar, nullptr);
  }
}

TEST_F(ReplyPlanTest, OnlyAPromiseToTheClientNeedsTheGrammar) {
  const auto format = Find({kThinks}).value();
  const auto needed_by = [&](ReplyWishes wishes) {
    wishes.format = format.get();
    const ReplyPlan plan = PlanReply(std::move(wishes)).value();
    EXPECT_NE(plan.grammar, nullptr);
    return plan.grammar_needed_by;
  };
  ToolUse tool_use = OneTool();
  EXPECT_EQ(needed_by({.tool_use = tool_use}), "");
  tool_use.parallel = false;
  EXPECT_EQ(needed_by({.tool_use = tool_use}), "parallel_tool_calls");
  tool_use.tools[0].strict = true;
  EXPECT_EQ(needed_by({.tool_use = tool_use}), "schema");
  tool_use.choice = ToolChoice::kRequired;
  EXPECT_EQ(needed_by({.tool_use = tool_use}), "tool_choice");
  EXPECT_EQ(needed_by({.constraint = Constraint{.field = "format"}}), "format");
  EXPECT_EQ(needed_by({.thinking_token_budget = 3}), "thinking_token_budget");
}

TEST_F(ReplyPlanTest, WhatTheFormatCannotGiveIsRefused) {
  const auto off = Find({kThinks, false, "none", "none"}).value();
  ToolUse required = OneTool();
  required.choice = ToolChoice::kRequired;
  EXPECT_EQ(FieldOf(PlanReply({.format = off.get(), .tool_use = required}).status()),
            "tool_choice");
  EXPECT_EQ(FieldOf(PlanReply({.format = off.get(), .thinking_token_budget = 3}).status()),
            "thinking_token_budget");
  EXPECT_EQ(PlanReply({.format = off.get(), .tool_use = OneTool()}).value().rules, nullptr);

  const auto plain = Find({kPlain}).value();
  const ToolUse no_object = OneTool(R"({"type": "string"})");
  EXPECT_EQ(FieldOf(PlanReply({.format = plain.get(), .tool_use = no_object}).status()), "schema");
}

TEST_F(ReplyPlanTest, ReasoningCannotStayInTheTextIfItsMarkersAreSpecialTokens) {
  const auto plan = [&] {
    const auto format = Find({kThinks}).value();
    return PlanReply({.format = format.get(), .splits_reasoning = false}).status();
  };
  EXPECT_TRUE(plan().ok());
  tokenizer_ =
      TokenizerRecipe{.added_tokens = R"([{"content": "</think>", "special": true}])"}.Build();
  EXPECT_THAT(MessageOf(plan()), HasSubstr("special tokens"));
}

TEST_F(ReplyPlanTest, PlanningStaysWithinItsEstimate) {
  ReplyWishes choices{.constraint = Constraint{.kind = Constraint::Kind::kChoice, .field = "a"}};
  choices.constraint->choices.assign(5000, "\x01");
  ReplyWishes tools;
  for (int i = 0; i < kMaxTools; ++i) {
    tools.tool_use.tools.push_back({.name = fmt::format("{:0128}", i), .parameters = "{}"});
  }
  std::string properties = R"("a":{})";
  for (int i = 0; i < 20'000; ++i) properties += R"(,"":{"const":1})";
  const ReplyWishes schema{.tool_use = OneTool(R"({"properties":{)" + properties + "}}")};

  for (const CallSyntax& syntax : CallSyntaxes()) {
    const std::string source =
        fmt::format("{}<think>{{% raw %}}{}{{% endraw %}}", kShowsTools, syntax.sign);
    const auto format = Find({source}).value();
    ASSERT_EQ(format->calls(), &syntax);
    for (ReplyWishes wishes : {choices, tools, schema}) {
      wishes.format = format.get();
      const int64_t estimate = PlanReplyBytes(wishes);
      const int64_t before = Heap().peak_bytes = Heap().live_bytes;
      EXPECT_TRUE(PlanReply(std::move(wishes)).ok());
      EXPECT_LE(Heap().peak_bytes - before, estimate) << syntax.names[0];
    }
  }
}

}  // namespace
}  // namespace cistern
