#include "scheduler/engine/request/choice_reader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "scheduler/engine/request/validator.h"
#include "tests/scheduler/engine/byte_model.h"
#include "tests/scheduler/engine/read_events.h"
#include "tests/scheduler/engine/request/chat_validator.h"

namespace cistern {
namespace {

static_assert(!std::is_default_constructible_v<ValidRequest> &&
              !std::is_move_assignable_v<ValidRequest>);

class ChoiceReaderTest : public testing::Test {
 protected:
  ValidRequest RequestWith(SamplingDraft sampling) const {
    const Validator validator(model_, {.num_blocks = 2, .max_model_len = 32}, {});
    return validator.Validate(DraftOf("a", std::move(sampling))).value();
  }

  // Each byte is a token.
  static ChoiceOutput OutputOf(std::string_view bytes, std::optional<Finish> finish = {}) {
    ChoiceOutput output{.finish = finish};
    for (const char byte : bytes) output.tokens.push_back(static_cast<unsigned char>(byte));
    return output;
  }

  const ServedModel model_ = ByteModel();
};

TEST_F(ChoiceReaderTest, TheEventsAreTheSameWhereverTheOutputIsCutInTwo) {
  struct Case {
    std::string bytes;
    Finish finish;
    std::string text;
    std::optional<std::string_view> stop_string;
  };
  const std::string long_text(300, 'x');
  const Case cases[] = {{"é€ENaEND", {}, "é€ENa", "END"},
                        {"aEN\n", {.stop_token = '\n'}, "aEN"},
                        {long_text + "\xC3", {FinishReason::kLength}, long_text + "\uFFFD"}};
  const ValidRequest request = RequestWith({.stop = {"END"}});
  for (const Case& each : cases) {
    for (size_t cut = 0; cut < each.bytes.size(); ++cut) {
      ChoiceReader reader(request, 0);
      const EventsRead first = ReadEvents(reader, OutputOf(each.bytes.substr(0, cut)));
      const EventsRead last = ReadEvents(reader, OutputOf(each.bytes.substr(cut), each.finish));
      EXPECT_EQ(first.text + last.text, each.text) << cut;
      EXPECT_FALSE(first.finish);
      EXPECT_EQ(last.finish.value().stop_string, each.stop_string);
    }
  }
}

TEST_F(ChoiceReaderTest, ALongOutputComesInShortEventsAndTheFinishIsLast) {
  const ValidRequest request = RequestWith({});
  const ChoiceOutput output = OutputOf(std::string(10'000, 'x'), Finish{FinishReason::kLength});
  ChoiceReader reader(request, 0);
  OutputEvents events = reader.Read(output);
  for (size_t num_read = 0; num_read < output.tokens.size();) {
    const std::string_view text = std::get<TextEvent>(events.Next().value()).text;
    ASSERT_TRUE(!text.empty() && text.size() <= 128);
    num_read += text.size();
  }
  EXPECT_EQ(std::get<FinishEvent>(events.Next().value()).reason, FinishReason::kLength);
  EXPECT_FALSE(events.Next());
}

class CallReaderTest : public ChoiceReaderTest, public ChatValidator {
 protected:
  static constexpr std::string_view kCall =
      R"(<tool_call>{"name": "f", "arguments": {"a": "END"}}</tool_call>)";

  ValidRequest RequestFor(std::string question) const {
    const Chat chat{.messages = {{"user", std::move(question)}}, .tool_use = {{{.name = "f"}}}};
    return Validate({.prompts = {chat}, .sampling = {.n = 2, .stop = {"END"}}, .request_id = "a"})
        .value();
  }

  static EventsRead Read(const ValidRequest& request, int choice,
                         const std::vector<ChoiceOutput>& outputs) {
    EventsRead read;
    ChoiceReader reader(request, choice);
    for (const ChoiceOutput& output : outputs) read = ReadEvents(reader, output, std::move(read));
    return read;
  }
};

TEST_F(CallReaderTest, CallsAndTheirIdsAreTheSameWhereverTheOutputIsCut) {
  const ValidRequest request = RequestFor("Hi");
  const std::string bytes = fmt::format("Yes. {0} {0}\n", kCall);
  const Finish finish{.stop_token = '\n'};
  const std::vector<std::string> ids = Read(request, 0, {OutputOf(bytes, finish)}).call_ids;
  for (size_t cut = 0; cut < bytes.size(); ++cut) {
    const EventsRead read =
        Read(request, 0, {OutputOf(bytes.substr(0, cut)), OutputOf(bytes.substr(cut), finish)});
    EXPECT_EQ(read.text, "Yes.");
    EXPECT_EQ(read.calls, R"([0 f]{"a": "END"}[1 f]{"a": "END"})");
    EXPECT_EQ(read.call_ids, ids);
    EXPECT_EQ(read.finish.value().reason, FinishReason::kToolCalls);
  }

  EXPECT_THAT(ids.at(0), testing::MatchesRegex("call_[a-zA-Z0-9]{24}"));
  EXPECT_NE(ids.at(0), ids.at(1));
  EXPECT_NE(ids.at(0), Read(request, 1, {OutputOf(kCall)}).call_ids.at(0));
  EXPECT_NE(ids.at(0), Read(RequestFor("Hi again"), 0, {OutputOf(kCall)}).call_ids.at(0));
}

TEST_F(CallReaderTest, OnlyAStopAfterWholeCallsFinishesAsToolCalls) {
  const ValidRequest request = RequestFor("Hi");
  const auto reason_of = [&](std::string_view bytes, FinishReason reason) {
    return Read(request, 0, {OutputOf(bytes, Finish{reason})}).finish.value().reason;
  };
  EXPECT_EQ(reason_of(kCall, FinishReason::kLength), FinishReason::kLength);
  EXPECT_EQ(reason_of(kCall.substr(0, kCall.find("END")), FinishReason::kStop),
            FinishReason::kStop);
  EXPECT_EQ(reason_of("No.", FinishReason::kStop), FinishReason::kStop);
}

TEST_F(CallReaderTest, TheStepLoopFindsNoStopStringInACall) {
  const ValidRequest request = RequestFor("Hi");
  ChoiceReader reader(request, 0);
  for (const char byte : std::string(kCall) + "EN") EXPECT_FALSE(reader.FindsStopString(byte));
  EXPECT_TRUE(reader.FindsStopString('D'));
}

}  // namespace
}  // namespace cistern
