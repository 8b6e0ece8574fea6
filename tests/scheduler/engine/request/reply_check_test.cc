// What the validator does with constraints, tools and budgets.
#include "scheduler/engine/request/reply_check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "common/field_error.h"
#include "tests/scheduler/engine/request/chat_validator.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using Kind = Constraint::Kind;
using testing::Contains;
using testing::Each;
using testing::Field;
using testing::HasSubstr;
using testing::Not;

RequestDraft Constrained(SamplingDraft sampling = {}) {
  RequestDraft draft = DraftOf("a", std::move(sampling));
  draft.constraint = {Kind::kRegex, "pattern", "b+"};
  return draft;
}

RequestDraft Offering(ToolUse tool_use, SamplingDraft sampling = {}) {
  return {.prompts = {Chat{.messages = {{"user", "Hi"}}, .tool_use = std::move(tool_use)}},
          .sampling = std::move(sampling)};
}

class ReplyCheckTest : public testing::Test, public ChatValidator {
 protected:
  std::string FieldRefused(RequestDraft draft) const {
    return FieldOf(Validate(std::move(draft)).status());
  }
};

TEST_F(ReplyCheckTest, AConstraintAppliesToEveryPrompt) {
  RequestDraft draft = Constrained();
  draft.prompts.emplace_back("c");
  const ValidRequest request = Validate(draft).value();
  ASSERT_NE(request.grammar(), nullptr);
  EXPECT_EQ(request.grammar()->pieces.at(0).text, "b+");
  EXPECT_THAT(request.tasks(), Each(Field(&Task::constrained, true)));
}

TEST_F(ReplyCheckTest, ARequestThatAsksForNothingOrGeneratesNothingIsFree) {
  for (const RequestDraft& draft : {DraftOf("a"), Offering({}), Constrained({.max_tokens = 0})}) {
    const ValidRequest request = Validate(draft).value();
    EXPECT_EQ(request.grammar(), nullptr);
    EXPECT_FALSE(request.tasks()[0].constrained);
  }
}

TEST_F(ReplyCheckTest, ABadConstraintIsRefusedUnderTheClientsName) {
  const std::string longest(kMaxGrammarTextBytes, 'a');
  const std::vector<Constraint> bad = {
      {Kind::kRegex, "mine", ""},
      {Kind::kEbnf, "mine", "\xFF"},
      {Kind::kJsonSchema, "mine", longest + " "},
      {Kind::kChoice, "mine", "", {}},
      {Kind::kChoice, "mine", "", {"a", ""}},
      {Kind::kChoice, "mine", "", {"\xC3"}},
      {Kind::kChoice, "mine", "", {longest, "b"}},
      {Kind::kChoice, "mine", "", std::vector<std::string>(kMaxConstraintChoices + 1, "a")}};
  RequestDraft draft = DraftOf("a");
  for (const Constraint& constraint : bad) {
    draft.constraint = constraint;
    EXPECT_EQ(FieldRefused(draft), "mine") << &constraint - bad.data();
  }
  draft.constraint = {Kind::kRegex, "mine", longest};
  EXPECT_THAT(Validate(draft), IsOk());
}

TEST_F(ReplyCheckTest, BadToolsAreRefusedByTokenizeToo) {
  const Tool tool{.name = "f"};
  const std::string half(kMaxGrammarTextBytes / 2 + 1, ' ');
  const std::vector<std::pair<const char*, ToolUse>> cases = {
      {"tools", {{{.name = ""}}}},
      {"tools", {{{.name = "a\"b"}}}},
      {"tools", {{{.name = "\xFF"}}}},
      {"tools", {{{.name = std::string(kMaxToolNameBytes + 1, 'a')}}}},
      {"tools", {{tool, tool}}},
      {"tools", {{{.name = "f", .description = "\xFF"}}}},
      {"tools", {{{.name = "f", .parameters = half}, {.name = "g", .parameters = half}}}},
      {"tool_choice", {.choice = ToolChoice::kRequired}},
      {"tool_choice", {{tool}, ToolChoice::kNamed, "g"}},
      {"tool_choice", {.tools = {tool}, .allowed_names = {"g"}}},
      {"tool_choice", {{tool, {.name = "g"}}, ToolChoice::kNamed, "f", true, {"g"}}}};
  for (const auto& [field, tool_use] : cases) {
    const RequestDraft draft = Offering(tool_use);
    EXPECT_EQ(FieldRefused(draft), field);
    EXPECT_EQ(FieldOf(validator().Tokenize(draft.prompts[0], false).status()), field);
  }
}

TEST_F(ReplyCheckTest, ThePromptHasEveryToolAndTheGrammarOnlyThoseAllowed) {
  ToolUse tool_use{{{.name = "first_tool"}, {.name = "second_tool"}}, ToolChoice::kRequired};
  const ValidRequest all = Validate(Offering(tool_use)).value();
  tool_use.allowed_names = {"second_tool"};
  const ValidRequest one = Validate(Offering(tool_use)).value();
  EXPECT_EQ(one.tasks()[0].prompt, all.tasks()[0].prompt);
  EXPECT_THAT(all.grammar()->structure, HasSubstr("first_tool"));
  EXPECT_THAT(one.grammar()->structure, Not(HasSubstr("first_tool")));
  EXPECT_THAT(one.grammar()->structure, HasSubstr("second_tool"));
}

TEST_F(ReplyCheckTest, ABudgetIsForAChatAndIsNotNegative) {
  const auto with_budget = [](RequestDraft draft, int64_t budget) {
    draft.thinking_token_budget = budget;
    return draft;
  };
  EXPECT_EQ(FieldRefused(with_budget(DraftOf("a"), 1)), "thinking_token_budget");
  EXPECT_EQ(FieldRefused(with_budget(Offering({}), -1)), "thinking_token_budget");
  EXPECT_THAT(Validate(with_budget(Offering({}), 1'000'000)), IsOk());
}

TEST_F(ReplyCheckTest, AGrammarMustBeFreeToEnd) {
  EXPECT_EQ(FieldRefused(Constrained({.min_tokens = 1})), "min_tokens");
  EXPECT_EQ(FieldRefused(Constrained({.ignore_eos = true})), "ignore_eos");
  EXPECT_EQ(FieldRefused(Constrained({.stop_token_ids = {'b'}})), "stop_token_ids");
  const SamplingDraft own_end{.stop_token_ids = {'\n'}, .ignore_eos = true};
  EXPECT_THAT(Validate(Constrained(own_end))->sampling().stop_tokens, Contains('\n'));
  model.eos_tokens.clear();
  EXPECT_THAT(Validate(Constrained()), FailsWith("pattern: needs a token to end the reply"));
}

TEST_F(ReplyCheckTest, WithNoGrammarProcessTheErrorNamesTheFlags) {
  limits.grammar_process_bytes = 0;
  EXPECT_THAT(Validate(Constrained()), FailsWith("--grammar-memory, or a larger --memory"));
  EXPECT_EQ(FieldRefused(Constrained()), "pattern");
  EXPECT_EQ(FieldRefused(Offering({{{.name = "f"}}, ToolChoice::kRequired})), "tool_choice");
}

TEST_F(ReplyCheckTest, OptionalCallsAreStillReadWhereNoGrammarCanRun) {
  const ToolUse tool_use{{{.name = "f"}}};
  const auto expect_read_freely = [&](SamplingDraft sampling) {
    const ValidRequest request = Validate(Offering(tool_use, std::move(sampling))).value();
    EXPECT_EQ(request.grammar(), nullptr);
    EXPECT_FALSE(request.tasks()[0].constrained);
    EXPECT_NE(request.reply_rules(), nullptr);
  };
  EXPECT_NE(Validate(Offering(tool_use))->grammar(), nullptr);
  expect_read_freely({.min_tokens = 1});
  expect_read_freely({.ignore_eos = true});
  expect_read_freely({.stop_token_ids = {','}});
  limits.grammar_process_bytes = 0;
  expect_read_freely({});
}

}  // namespace
}  // namespace cistern
