// The step loop against a grammar process that answers only when the test says so.
#include <thread>

#include "tests/scheduler/engine/step_loop_fixture.h"

namespace cistern {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class GrammarsTest : public StepLoopTest {
 protected:
  GrammarsTest() : StepLoopTest(DeviceKind::kCpu, {.grammar_process_bytes = kGiB}) {}

  Generation SubmitConstrained() {
    RequestDraft draft = DraftOf("a");
    draft.constraint = {.kind = Constraint::Kind::kRegex, .field = "regex", .text = "x*"};
    return Submit(std::move(draft)).value();
  }

  void OpenAll(const absl::Status& status = absl::OkStatus()) {
    for (const RequestId id : std::exchange(grammars_.opening, {})) {
      grammars_.listener.on_opened(id, status);
    }
    Settle();
  }

  // Returns the tokens that the queries told of.
  std::string AnswerAll() {
    std::string told;
    std::vector<MaskAnswer> answers;
    for (const MaskQuery& query : std::exchange(grammars_.queries, {})) {
      told.append(query.new_tokens.begin(), query.new_tokens.end());
      answers.push_back({query.choice, mask_});
    }
    grammars_.listener.on_masks(answers);
    Settle();
    return told;
  }

  void Lose(std::optional<RequestId> culprit, const absl::Status& cause) {
    grammars_.queries.clear();
    grammars_.opening.clear();
    GrammarService::Listener(grammars_.listener).on_lost(culprit, cause);
    Settle();
  }

  bool Counted(std::string_view counter, std::string_view reason, int count) const {
    return metrics_.Scrape().find(fmt::format("{}{{model_name=\"\",reason=\"{}\"}} {}\n", counter,
                                              reason, count)) != std::string::npos;
  }

  // The fixture gives a mask half a millisecond, and then only the loop's own alarm wakes it.
  void AwaitLateMasks() {
    while (metrics_.Scrape().find("late_masks_total{model_name=\"\"} 1") == std::string::npos) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    Settle();
  }

  const TokenMask mask_ = std::make_shared<std::vector<uint32_t>>(MaskWordsFor(256), ~0U);
};

TEST_F(GrammarsTest, ARequestIsNeitherConfirmedNorComputedBeforeItsFirstMask) {
  const Generation generation = SubmitConstrained();
  OpenAll();
  EXPECT_FALSE(generation.confirmed());
  EXPECT_THAT(workers_.steps, IsEmpty());

  EXPECT_EQ(AnswerAll(), "");
  EXPECT_TRUE(generation.confirmed());
  ASSERT_FALSE(workers_.steps.empty());
  EXPECT_TRUE(workers_.steps.front().chunks.front().masked);
  ASSERT_THAT(workers_.masks, SizeIs(1));
  EXPECT_THAT(workers_.masks.front().masks, ElementsAre(mask_));
}

TEST_F(GrammarsTest, AGrammarThatIsRefusedEndsItsRequestAndIsClosed) {
  const Generation generation = SubmitConstrained();
  OpenAll(FieldError("regex", "is too costly"));
  EXPECT_EQ(FieldOf(generation.ending().value()), "regex");
  EXPECT_THAT(grammars_.open, IsEmpty());
  EXPECT_THAT(workers_.steps, IsEmpty());
}

TEST_F(GrammarsTest, AClientsBadGrammarIsNeverCountedAsTheServersError) {
  const Generation refused = SubmitConstrained();
  OpenAll(FieldError("regex", "is too costly"));
  EXPECT_TRUE(Counted("rejected_total", "invalid", 1));
  const Generation crowded_out = SubmitConstrained();
  OpenAll(absl::ResourceExhaustedError("no room"));
  EXPECT_TRUE(Counted("rejected_total", "overloaded", 1));

  const Generation accepted = SubmitConstrained();
  OpenAll();
  AnswerAll();
  Lose(*grammars_.open.begin(), FieldError("regex", "killed the process"));
  EXPECT_TRUE(Counted("failure_total", "invalid", 1));
  EXPECT_TRUE(Counted("rejected_total", "invalid", 1));
  EXPECT_TRUE(Counted("failure_total", "error", 0));
}

TEST_F(GrammarsTest, ARequestThatIsDroppedWhileItCompilesIsClosed) {
  SubmitConstrained();
  EXPECT_EQ(Settle().num_requests_waiting, 0);
  EXPECT_THAT(grammars_.open, IsEmpty());
  OpenAll();
  EXPECT_THAT(grammars_.queries, IsEmpty());
}

TEST_F(GrammarsTest, ANewProcessIsToldEveryTokenAndOnlyTheCulpritFails) {
  Generation honest = SubmitConstrained();
  OpenAll();
  AnswerAll();
  Sample("x");
  const Generation hostile = SubmitConstrained();

  Lose(grammars_.opening.front(), FieldError("regex", "killed the process"));
  EXPECT_EQ(FieldOf(hostile.ending().value()), "regex");
  EXPECT_THAT(grammars_.opening, SizeIs(1));
  EXPECT_EQ(grammars_.num_reopened, 1);
  OpenAll();
  EXPECT_EQ(AnswerAll(), "x");
  EXPECT_FALSE(honest.ending());
}

TEST_F(GrammarsTest, ARequestFailsIfProcessAfterProcessDiesBeforeItGetsAMask) {
  const Generation generation = SubmitConstrained();
  for (int i = 0; i < 5; ++i) {
    EXPECT_FALSE(generation.ending());
    Lose(std::nullopt, absl::UnavailableError("killed"));
  }
  EXPECT_THAT(std::string(generation.ending().value().message()), HasSubstr("failed each time"));
}

TEST_F(GrammarsTest, ARequestThatWaitsForNoMaskOutlivesAnyNumberOfProcesses) {
  const Generation generation = SubmitConstrained();
  OpenAll();
  AnswerAll();
  for (int i = 0; i < 10; ++i) {
    Lose(std::nullopt, absl::UnavailableError("killed"));
    OpenAll();
  }
  EXPECT_FALSE(generation.ending());
}

TEST_F(GrammarsTest, TheStatusDoesNotGiveAwayAGrammarsExactSize) {
  EXPECT_EQ(Settle().grammars.cached_bytes, kMiB);
}

TEST_F(GrammarsTest, AStepGoesOnWithoutALateMaskAndItsTokenIsThrownAway) {
  Generation generation = SubmitConstrained();
  OpenAll();
  AnswerAll();
  ASSERT_THAT(workers_.steps, SizeIs(2));
  Sample("x");
  AwaitLateMasks();
  EXPECT_THAT(workers_.masks.back().masks, ElementsAre(nullptr));
  while (!workers_.steps.empty()) Sample("?");
  EXPECT_THAT(workers_.releases, SizeIs(1));
  AcknowledgeAll();

  EXPECT_EQ(AnswerAll(), "x");
  ASSERT_THAT(workers_.steps, SizeIs(1));
  Sample("\n");
  EXPECT_EQ(ReadAll(generation), "x");
  EXPECT_THAT(grammars_.open, IsEmpty());
}

}  // namespace
}  // namespace cistern
