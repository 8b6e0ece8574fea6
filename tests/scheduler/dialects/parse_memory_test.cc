// Holds the parsers to HttpParseBytes, by counting what passes through operator new.
#include <gtest/gtest.h>

#include <string>

#include "scheduler/api/http/http_memory.h"
#include "scheduler/dialects/anthropic/request.h"
#include "scheduler/dialects/openai/chat_completion.h"
#include "scheduler/dialects/openai/completion.h"
#include "scheduler/dialects/responses/request.h"
#include "tests/support/heap_use.h"

namespace cistern {
namespace {

using anthropic::ParseMessages;
using openai::ParseChatCompletion;
using openai::ParseCompletion;
using responses::ParseCreate;
using Parser = decltype(Dialect::parse);

// A body is `start`, then copies of `unit` with any # replaced by a count, then `end`.
struct Shape {
  Parser parser;
  std::string start;
  std::string unit;
  std::string end;

  std::string Body(size_t max_bytes) const {
    std::string body = start;
    const size_t mark = unit.find('#');
    for (int count = 0; body.size() + unit.size() + end.size() + 8 <= max_bytes; ++count) {
      body += mark == std::string::npos ? unit
                                        : std::string(unit).replace(mark, 1, std::to_string(count));
    }
    return body + end;
  }
};

absl::Status ParseWithinBound(Parser parser, const std::string& body) {
  const int64_t before = Heap().peak_bytes = Heap().live_bytes;
  const absl::StatusOr<JsonValue> json = JsonValue::Parse(body);
  absl::Status status = json.ok() ? parser(*json, "model", false).status() : json.status();
  const int64_t used = Heap().peak_bytes - before;
  EXPECT_LE(used, HttpParseBytes(std::ssize(body))) << body.size() << ": " << body.substr(0, 80);
  return status;
}

TEST(ParseMemory, TheCostliestBodiesStayWithinTheBound) {
  const std::string message = R"({"messages":[{"role":"assistant",)";
  const std::string calls = R"({"messages":[{"role":"assistant","tool_calls":[)";
  const std::string kwargs = R"({"messages":[],"chat_template_kwargs":{)";
  const std::string blocks = R"({"max_tokens":1,"messages":[{"role":"user","content":[)";
  const std::string text(16, 't');  // The shortest that needs the heap.
  const std::vector<Shape> shapes = {
      {ParseCompletion, R"({"prompt":[)", "1,", "1]}"},
      {ParseCompletion, R"({"prompt":[)", "[1],", "[1]]}"},
      {ParseCompletion, R"({"echo":true,"prompt":")", "a", "\"}"},
      {ParseCompletion, R"({"echo":true,"prompt":[)", '"' + text + "\",", "\"\"]}"},
      {ParseCompletion, R"({"prompt":"","stop":[)", "\"\",", "\"\"]}"},
      {ParseCompletion, R"({"prompt":"","stop_token_ids":[)", "1,", "1]}"},
      {ParseCompletion, R"({"prompt":"","logit_bias":{)", "\"#\":1,", "\"1\":1}}"},
      {ParseCompletion, R"({"prompt":"","guided_choice":[)", '"' + text + "\",", "\"\"]}"},
      {ParseCompletion, R"({"prompt":"","response_format":{"type":"json_schema","schema":{"a":[)",
       "1,", "1]}}}"},
      {ParseCompletion, "{", "\"#\":1,", "\"\":1}"},
      {ParseCompletion, "{", "\n", "!"},
      {ParseChatCompletion, R"({"messages":[)", R"({"role":""},)", R"({"role":""}]})"},
      {ParseChatCompletion, R"({"messages":[)", R"({"role":"","content":"","a":""},)",
       R"({"role":""}]})"},
      {ParseChatCompletion, message + R"("content":[)", R"({"text":"a"},)", R"({"text":""}]}]})"},
      {ParseChatCompletion, message + R"("a":[)", "[],", "0]}]}"},
      {ParseChatCompletion, calls, R"({"arguments":""},)", "0]}]}"},
      {ParseChatCompletion, calls + R"({"arguments":"{\"a\":[)", "[],", R"(0]}"}]}]})"},
      {ParseChatCompletion, calls + R"({"arguments":"{\"a\":\")", "a", R"(\"}"}]}]})"},
      {ParseChatCompletion, message + R"("a":[)", '"' + text + "\",", "0]}]}"},
      {ParseChatCompletion, message + R"("a":[)", '"' + std::string(150, 't') + "\",", "0]}]}"},
      {ParseChatCompletion, kwargs, '"' + text + "#\":\"" + text + "\",", "\"\":0}}"},
      {ParseChatCompletion, kwargs, "\"#\":\"" + std::string(300, 't') + "\",", "\"\":0}}"},
      {ParseCreate, R"({"input":"","instructions":")", "a", "\"}"},
      {ParseCreate, R"({"input":"","tools":[{"name":"f","parameters":{"a":")", "a", "\"}}]}"},
      {ParseCreate, R"({"input":[{"type":")", "a", "\"}]}"},
      {ParseCreate, R"({"input":[)", R"({"role":"","content":""},)", "0]}"},
      {ParseCreate, R"({"input":[)",
       R"({"type":"function_call","call_id":"","name":"","arguments":""},)", "0]}"},
      {ParseCreate, R"({"input":[{"type":"reasoning","content":[)",
       R"({"text":")" + std::string(999, 't') + "\"},", "0]}]}"},
      {ParseMessages, blocks, R"({"type":"text","text":")" + std::string(999, 't') + "\"},",
       "0]}]}"},
      {ParseMessages, blocks, R"({"type":"tool_result","tool_use_id":"#"},)", "0]}]}"},
      {ParseMessages,
       blocks + R"({"type":"tool_result","tool_use_id":"1","is_error":true,"content":")", "a",
       "\"}]}]}"},
  };
  for (const Shape& shape : shapes) {
    for (const int64_t size : {4 * kKiB, 16 * kKiB, 64 * kKiB, 112 * kKiB, 2 * kMiB}) {
      ParseWithinBound(shape.parser, shape.Body(size)).IgnoreError();
    }
  }
}

TEST(ParseMemory, LongHonestRequestsAreAccepted) {
  const Shape ids = {ParseCompletion, R"({"prompt":[)", "151935, ", "1]}"};
  EXPECT_EQ(ParseWithinBound(ids.parser, ids.Body(2 * kMiB)), absl::OkStatus());
  const Shape turns = {ParseChatCompletion, R"({"messages":[)",
                       R"({"role": "user", "content": "What comes after #?"}, )",
                       R"({"role":"user"}]})"};
  EXPECT_EQ(ParseWithinBound(turns.parser, turns.Body(400 * kKiB)), absl::OkStatus());
}

}  // namespace
}  // namespace cistern
