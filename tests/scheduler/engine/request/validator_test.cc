#include "scheduler/engine/request/validator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>
#include <vector>

#include "common/field_error.h"
#include "scheduler/text/chat/chat_encoder.h"
#include "tests/scheduler/engine/byte_model.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using testing::ElementsAre;

class ValidatorTest : public testing::Test {
 protected:
  absl::StatusOr<ValidRequest> Validate(RequestDraft draft) const {
    return Validator(model_, {.num_blocks = 2, .max_model_len = 32}, {}).Validate(std::move(draft));
  }
  std::string FieldRefused(RequestDraft draft) const {
    return FieldOf(Validate(std::move(draft)).status());
  }

  ServedModel model_ = ByteModel();
};

TEST_F(ValidatorTest, NamesTheSamplingFieldThatIsOutOfRange) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  const std::vector<std::pair<const char*, SamplingDraft>> cases = {
      {"max_tokens", {.max_tokens = -1}},
      {"max_tokens", {.max_tokens = std::numeric_limits<int64_t>::max()}},
      {"min_tokens", {.max_tokens = 2, .min_tokens = 3}},
      {"n", {.n = 0}},
      {"n", {.n = 1LL << 32 | 1}},
      {"temperature", {.temperature = kNan}},
      {"top_p", {.top_p = 1.5}},
      {"top_k", {.top_k = -2}},
      {"min_p", {.min_p = -0.1}},
      {"repetition_penalty", {.repetition_penalty = 1e-60}},
      {"presence_penalty", {.presence_penalty = kNan}},
      {"frequency_penalty", {.frequency_penalty = 3}},
      {"logit_bias", {.logit_bias = {{256, 1}}}},
      {"logit_bias", {.logit_bias = {{1, kNan}}}},
      {"stop", {.stop = {""}}},
      {"stop", {.stop = {"\xFF"}}},
      {"stop_token_ids", {.stop_token_ids = {-1}}},
      {"logprobs", {.logprobs = 21}}};
  for (const auto& [field, sampling] : cases)
    EXPECT_EQ(FieldRefused(DraftOf("a", sampling)), field);
}

TEST_F(ValidatorTest, OneBadPromptRefusesTheWholeList) {
  const std::vector<Prompt> bad = {std::string(), std::string("\xC3"), std::string(33, 'a'),
                                   std::vector<TokenId>{256}};
  for (const Prompt& prompt : bad) {
    EXPECT_EQ(FieldRefused({.prompts = {std::string("fine"), prompt}}), "prompt");
  }
}

TEST_F(ValidatorTest, ThePromptAndItsAnswerMayFillTheContextExactly) {
  EXPECT_EQ(Validate(DraftOf(std::string(30, 'a')))->tasks()[0].max_tokens, 2);
  EXPECT_THAT(Validate(DraftOf(std::string(32, 'a'), {.max_tokens = 0})), IsOk());
  EXPECT_THAT(Validate(DraftOf(std::string(32, 'a'))), FailsWith("maximum context length is 32"));
  EXPECT_THAT(Validate(DraftOf(std::string(30, 'a'), {.max_tokens = 3})),
              FailsWith("the prompt's 30 tokens and 3 more"));
}

TEST_F(ValidatorTest, EqualPromptsShareASeedOnlyIfOneIsGiven) {
  RequestDraft draft{.prompts = {std::string("a"), std::string("a")}};
  const ValidRequest unseeded = *Validate(draft);
  EXPECT_NE(unseeded.tasks()[0].seed, unseeded.tasks()[1].seed);
  draft.sampling.seed = 5;
  EXPECT_EQ(Validate(draft)->tasks()[1].seed, 5);
}

TEST_F(ValidatorTest, TheModelsDefaultsGiveWayToTheRequest) {
  model_.default_rules = {.temperature = 0.5, .top_k = 7};
  const ValidRequest request = *Validate(DraftOf("a", {.top_k = -1, .stop_token_ids = {1, 1}}));
  EXPECT_EQ(request.sampling().rules.temperature, 0.5);
  EXPECT_EQ(request.sampling().rules.top_k, 0);
  EXPECT_THAT(request.sampling().stop_tokens, ElementsAre(1, '\n'));
}

TEST_F(ValidatorTest, ScoringCanSkipItsStartAndARefusalStillQuotesTheClientsNumber) {
  const auto validate = [&](int64_t start) {
    RequestDraft draft = DraftOf("abcd");
    draft.prompt_logprobs = {.start = start, .skip_start = true};
    return Validate(std::move(draft));
  };
  for (const auto& [start, first_scored] : {std::pair{0, 1}, {1, 2}, {3, 4}, {4, 4}}) {
    EXPECT_EQ(validate(start)->tasks()[0].scoring.value().start, first_scored);
  }
  EXPECT_THAT(validate(5), FailsWith("must be from 0 to 4, not 5"));
}

TEST_F(ValidatorTest, AChatNeedsATemplate) {
  EXPECT_THAT(Validate({.prompts = {Chat{.messages = {{"user", "Hi"}}}}}),
              FailsWith("--chat-template"));
}

TEST_F(ValidatorTest, ATemplateCannotTakeASmallBodyPastItsIntakeThreadsMemory) {
  const TempDir no_files;
  model_.chat_template = *ChatTemplate::Load(no_files.path(), *model_.tokenizer,
                                             {.override_template = "{{ 'ab ' * 100000 }}"});
  model_.chat_encoder =
      std::make_shared<ChatEncoder>(*model_.chat_template, *model_.tokenizer, /*is_override=*/true);
  const Validator validator(model_, {}, {});
  const Chat chat{.messages = {{"user", "Hi"}}};
  EXPECT_TRUE(absl::IsOutOfRange(validator.ForBody(100).Tokenize(chat, false).status()));
  EXPECT_EQ(validator.ForBody(kMiB).Tokenize(chat, false).value().size(), 300000);
}

}  // namespace
}  // namespace cistern
