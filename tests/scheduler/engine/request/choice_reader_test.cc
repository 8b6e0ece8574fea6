#include "scheduler/engine/request/choice_reader.h"

#include <gtest/gtest.h>

#include <string>
#include <type_traits>
#include <utility>

#include "scheduler/engine/request/validator.h"
#include "tests/scheduler/engine/byte_model.h"
#include "tests/scheduler/engine/read_events.h"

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

}  // namespace
}  // namespace cistern
