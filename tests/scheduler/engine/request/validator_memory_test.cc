// Holds parsing and validating to the plan's bounds, by counting what passes through operator new.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "scheduler/api/http/http_memory.h"
#include "scheduler/dialects/openai/chat_completion.h"
#include "tests/scheduler/engine/request/chat_validator.h"
#include "tests/support/heap_use.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

// `count` copies of `item` between commas, with any # replaced by the copy's number.
std::string ListOf(int count, const std::string& item) {
  std::string list;
  const size_t mark = item.find('#');
  for (int i = 0; i < count; ++i) {
    if (i > 0) list += ',';
    list +=
        mark == std::string::npos ? item : std::string(item).replace(mark, 1, std::to_string(i));
  }
  return list;
}

std::string Tools(int num_tools, int num_properties, int description_bytes) {
  const std::string tool = fmt::format(
      R"({{"function":{{"name":"f#","description":"{}","parameters":{{"properties":{{{}}}}}}}}})",
      std::string(description_bytes, ' '), ListOf(num_properties, R"("p#":{"type":"string"})"));
  return fmt::format(R"("tools":[{}],)", ListOf(num_tools, tool));
}

std::string Rounds(int num_rounds, int num_calls, int result_bytes) {
  const std::string call = R"({"id":"#","function":{"name":"f0","arguments":"{\"a\":1}"}})";
  const std::string result = fmt::format(R"({{"role":"tool","tool_call_id":"#","content":"{}"}})",
                                         std::string(result_bytes, ' '));
  const std::string round = fmt::format(R"({{"role":"assistant","tool_calls":[{}]}},{})",
                                        ListOf(num_calls, call), ListOf(num_calls, result));
  return fmt::format(R"("messages":[{{"role":"user","content":"Hi"}},{}])",
                     ListOf(num_rounds, round));
}

std::string Choices(int count, int choice_bytes) {
  std::string escaped;
  for (int i = 0; i < choice_bytes; ++i) escaped += "\\n";
  return fmt::format(R"("structured_outputs":{{"choice":[{}]}},)",
                     ListOf(count, "\"#" + escaped + '"'));
}

class ValidatorMemory : public testing::Test, public ChatValidator {
 protected:
  absl::Status AcceptWithinBounds(const std::string& fields) {
    const std::string body = "{" + fields + "}";
    const int64_t body_bytes =  // The largest that this body's intake thread takes.
        std::ssize(body) <= kSmallBodyBytes ? kSmallBodyBytes : limits.max_request_bytes;
    const int64_t before = Heap().peak_bytes = Heap().live_bytes;
    auto parsed = openai::ParseChatCompletion(JsonValue::Parse(body).value(), "", false);
    EXPECT_LE(Heap().peak_bytes - before, HttpParseBytes(std::ssize(body)));
    RETURN_IF_ERROR(parsed.status());

    // Only what the draft really takes is allowed for, so that its slack hides nothing.
    const int64_t draft_bytes = Heap().live_bytes - before;
    Heap().peak_bytes = Heap().live_bytes;
    absl::Status status =
        validator().ForBody(body_bytes).Validate(std::move(parsed->draft)).status();
    EXPECT_LE(Heap().peak_bytes - before, Validator::WorkingBytes(body_bytes, draft_bytes));
    return status;
  }
};

TEST_F(ValidatorMemory, AnAgentsRequestsAreAccepted) {
  EXPECT_THAT(AcceptWithinBounds(Tools(128, 10, 1000) + Rounds(200, 2, 500)), IsOk());
  EXPECT_THAT(AcceptWithinBounds(Tools(kMaxTools, 1, 0) + Rounds(1, 1, 0)), IsOk());
  EXPECT_THAT(AcceptWithinBounds(Choices(2048, 200) + Rounds(1, 1, 0)), IsOk());
}

TEST_F(ValidatorMemory, TheCostliestRequestsStayWithinTheBounds) {
  for (const std::string& fields :
       {Tools(1, 2500, 0) + Rounds(1, 1, 0), Tools(1, 80'000, 0) + Rounds(1, 1, 0),
        Tools(2, 1, 900'000) + Rounds(1, 1, 0), Tools(1, 1, 0) + Rounds(1, 500, 0),
        Tools(1, 1, 0) + Rounds(1, 15'000, 0), Tools(1, 1, 0) + Rounds(400, 1, 0),
        Tools(1, 1, 0) + Rounds(1, 2, 900'000), Choices(2048, 10) + Rounds(1, 1, 0)}) {
    AcceptWithinBounds(fields).IgnoreError();
  }
}

}  // namespace
}  // namespace cistern
