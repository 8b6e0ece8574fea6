// Holds a reply's readers to what is charged for them, by counting what goes through operator new.
#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "scheduler/dialects/kept_output.h"
#include "scheduler/dialects/reply_items.h"
#include "tests/scheduler/engine/request/chat_validator.h"
#include "tests/support/heap_use.h"

namespace cistern {
namespace {

class ReaderMemory : public testing::Test, public ChatValidator {
 protected:
  ValidRequest RequestWith(SamplingDraft sampling) const {
    const Chat chat{.messages = {{"user", "Hi"}}, .tool_use = {{{.name = "f"}}}};
    return Validate({.prompts = {chat}, .sampling = std::move(sampling)}).value();
  }

  // `start`, then many copies of `unit`. Each byte is a token.
  static ChoiceOutput OutputOf(std::string text, std::string_view unit) {
    for (int i = 0; i < 2000; ++i) text += unit;
    ChoiceOutput output{.finish = Finish{FinishReason::kLength}};
    for (const char byte : text) output.tokens.push_back(static_cast<unsigned char>(byte));
    return output;
  }

  template <typename Work>
  static int64_t PeakOf(Work work) {
    const int64_t before = Heap().peak_bytes = Heap().live_bytes;
    work();
    return Heap().peak_bytes - before;
  }
};

TEST_F(ReaderMemory, TheCostliestRepliesStayWithinTheCharge) {
  const ValidRequest request = RequestWith({});
  const std::string call = R"(<tool_call>{"name": "f", "arguments": {)";
  for (const ChoiceOutput& output :
       {OutputOf("", call + "}}</tool_call>"), OutputOf("", call + "}}</tool_call>a"),
        OutputOf("", call + "</tool_call>"), OutputOf(call + R"("a": ")", "\x01\xff"),
        OutputOf("", "\xff <tool_")}) {
    const auto read_events = [&] {
      ChoiceReader reader(request, 0);
      for (OutputEvents events = reader.Read(output); events.Next();) {
      }
    };
    const auto read_items = [&] {
      ItemReader items(request);
      for (items.Read(output); items.Next();) {
      }
    };
    EXPECT_LE(PeakOf(read_events), ChoiceReader::MemoryBytes(request));
    EXPECT_LE(PeakOf(read_items), ItemReader::MemoryBytes(request));
  }
}

TEST_F(ReaderMemory, KeptOutputStaysWithinTheChargeAsItGrows) {
  constexpr int kMaxTokens = 600;
  const ValidRequest request = RequestWith({.max_tokens = kMaxTokens, .n = 3, .logprobs = 2});
  Delta delta;
  delta.tokens.resize(5);
  delta.logprobs.resize(delta.tokens.size() * request.logprobs_per_token());
  std::vector<ChoiceOutput> kept(3);
  const int64_t before = Heap().peak_bytes = Heap().live_bytes;
  for (int size = 5, allowance = 64; size <= kMaxTokens; size += 5) {
    if (size > allowance) allowance = std::min(2 * allowance, kMaxTokens);
    for (ChoiceOutput& output : kept) KeepDelta(request, delta, output);
    ASSERT_LE(Heap().peak_bytes - before, 3 * KeptBytesPerToken(request) * allowance) << size;
  }
}

}  // namespace
}  // namespace cistern
