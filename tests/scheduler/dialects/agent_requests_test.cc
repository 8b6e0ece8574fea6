// The parsers of /v1/responses and /v1/messages.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/field_error.h"
#include "scheduler/dialects/anthropic/request.h"
#include "scheduler/dialects/responses/request.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;
using Refusals = std::vector<std::pair<std::string, std::string>>;  // A field, and the fields sent.

// `fields` is the inside of the body's object. Of two fields with one name, the last counts.
absl::StatusOr<ParsedRequest> Parse(const Dialect& dialect, const std::string& fields,
                                    bool ignore_unknown) {
  const std::string text = "{" + fields + "}";
  return dialect.parse(JsonValue::Parse(text).value(), "served", ignore_unknown);
}

absl::StatusOr<ParsedRequest> Response(const std::string& fields, bool ignore_unknown = false) {
  return Parse(responses::kCreate, R"("input":"p",)" + fields, ignore_unknown);
}

absl::StatusOr<ParsedRequest> Message(const std::string& fields, bool ignore_unknown = false) {
  return Parse(anthropic::kMessages,
               R"("max_tokens":9,"messages":[{"role":"user","content":"p"}],)" + fields,
               ignore_unknown);
}

Chat ChatOf(absl::StatusOr<ParsedRequest> request) {
  return std::get<Chat>(std::move(request).value().draft.prompts.at(0));
}

// Each as "role: content", and then its reasoning in brackets.
std::vector<std::string> TurnsOf(absl::StatusOr<ParsedRequest> request) {
  std::vector<std::string> turns;
  for (const ChatMessage& message : ChatOf(std::move(request)).messages) {
    turns.push_back(message.role + ": " + message.content.value_or(""));
    if (const jinja::Value* reasoning = jinja::Find(message.other_fields, "reasoning_content")) {
      turns.back() += fmt::format(" [{}]", reasoning->as_string());
    }
  }
  return turns;
}

TEST(ResponsesRequest, ItsOwnFieldsAndTheExtrasReachTheDraft) {
  const ParsedRequest request = *Response(R"("max_output_tokens":5, "top_k":4, "min_tokens":2,
      "thinking_token_budget":3, "reasoning":{"effort":"low"}, "parallel_tool_calls":false,
      "text":{"format":{"type":"json_schema","name":"n","strict":true,"schema":{"const": 1}}},
      "tools":[{"type":"function","name":"f","strict":true,"parameters":{"type": "object"}}],
      "tool_choice":{"type":"function","name":"f"})");
  const RequestDraft& draft = request.draft;
  const SamplingDraft& s = draft.sampling;
  EXPECT_THAT((std::vector{s.max_tokens, s.top_k, s.min_tokens, draft.thinking_token_budget}),
              ElementsAre(5, 4, 2, 3));
  EXPECT_EQ(draft.constraint->text, R"({"const": 1})");
  const Chat& chat = std::get<Chat>(draft.prompts.at(0));
  EXPECT_EQ(chat.reasoning_effort, "low");
  EXPECT_EQ(chat.tool_use.choice, ToolChoice::kNamed);
  EXPECT_EQ(chat.tool_use.chosen_name, "f");
  EXPECT_FALSE(chat.tool_use.parallel);
  EXPECT_TRUE(chat.tool_use.tools.at(0).strict);
  EXPECT_EQ(chat.tool_use.tools.at(0).field, "tools[0].parameters");

  const Chat some = ChatOf(Response(R"("tool_choice":{"type":"allowed_tools","mode":"required",
      "tools":[{"type":"function","name":"g"}]})"));
  EXPECT_EQ(some.tool_use.choice, ToolChoice::kRequired);
  EXPECT_THAT(some.tool_use.allowed_names, ElementsAre("g"));
}

TEST(ResponsesRequest, TheItemsOfOneReplyMakeOneMessage) {
  EXPECT_THAT(TurnsOf(Response(R"("instructions":"s", "input":[
      {"role":"assistant","content":"a"},
      {"role":"assistant","content":[{"type":"refusal","refusal":"b"}]},
      {"role":"user","content":[{"type":"input_text","text":"c"},{"type":"input_text","text":"d"}]},
      {"type":"reasoning","summary":[{"type":"summary_text","text":"e"}],"encrypted_content":"x"},
      {"type":"function_call","call_id":"1","name":"f","arguments":"{"},
      {"role":"assistant","content":"g"},
      {"type":"function_call_output","call_id":"1","output":[{"type":"input_text","text":"h"}]}])")),
              ElementsAre("system: s", "assistant: a", "assistant: b", "user: c\nd",
                          "assistant: g [e]", "tool: h"));
}

TEST(ResponsesRequest, WhatCannotBeDoneIsRefusedByNameEvenIfUnknownFieldsAreIgnored) {
  const Refusals refusals = {
      {"previous_response_id", R"("previous_response_id":"resp_1")"},
      {"conversation", R"("conversation":{"id":"c"})"},
      {"prompt", R"("prompt":{"id":"p"})"},
      {"background", R"("background":true)"},
      {"truncation", R"("truncation":"auto")"},
      {"include", R"("include":["message.output_text.logprobs"])"},
      {"n", R"("n":2)"},
      {"include_reasoning", R"("include_reasoning":false)"},
      {"input", R"("input":null)"},
      {"input[0]", R"("input":["a"])"},
      {"input[0].role", R"("input":[{"content":"a"}])"},
      {"input[0].type", R"("input":[{"type":"item_reference","id":"msg_1"}])"},
      {"input[0].type", R"("input":[{"id":"msg_1"}])"},
      {"input[0].call_id", R"("input":[{"type":"function_call_output","output":""}])"},
      {"input[0].encrypted_content", R"("input":[{"type":"reasoning","encrypted_content":"x"}])"},
      {"input[0].content[0].type",
       R"("input":[{"role":"user","content":[{"type":"input_image"}]}])"},
      {"tools[0].type", R"("tools":[{"type":"web_search"}])"},
      {"tools[0].type", R"("tools":[{"type":"custom","name":"apply_patch"}])"},
      {"tool_choice.type", R"("tool_choice":{"type":"file_search"})"},
      {"text.format.schema", R"("text":{"format":{"type":"json_schema"}})"},
  };
  for (const auto& [field, fields] : refusals) {
    EXPECT_EQ(FieldOf(Response(fields, /*ignore_unknown=*/true).status()), field) << fields;
  }
  EXPECT_EQ(FieldOf(Response(R"("text":{"verbosity":"low"})").status()), "text.verbosity");
}

TEST(MessagesRequest, ItsOwnFieldsAndTheExtrasReachTheDraft) {
  const ParsedRequest request = *Message(R"("top_k":4, "stop_sequences":["a"], "cache_salt":"c",
      "thinking":{"type":"enabled","budget_tokens":3},
      "output_format":{"type":"json_schema","schema":{"const": 1}},
      "tools":[{"name":"f","strict":true,"input_schema":{"type": "object"}}],
      "tool_choice":{"type":"tool","name":"f","disable_parallel_tool_use":true})");
  const RequestDraft& draft = request.draft;
  const SamplingDraft& s = draft.sampling;
  EXPECT_THAT((std::vector{s.max_tokens, s.top_k, draft.thinking_token_budget}),
              ElementsAre(9, 4, 3));
  EXPECT_THAT(s.stop, ElementsAre("a"));
  EXPECT_EQ(draft.cache_salt, "c");
  EXPECT_EQ(draft.constraint->field, "output_format.schema");
  const Chat& chat = std::get<Chat>(draft.prompts.at(0));
  EXPECT_TRUE(chat.asks_to_reason);
  EXPECT_EQ(chat.tool_use.chosen_name, "f");
  EXPECT_FALSE(chat.tool_use.parallel);
  EXPECT_TRUE(chat.tool_use.tools.at(0).strict);

  const char* off = R"("thinking":{"type":"disabled"}, "output_config":{"effort":"high"})";
  EXPECT_EQ(ChatOf(Message(off)).reasoning_effort, "none");
}

TEST(MessagesRequest, NeighboursWithOneRoleMakeOneTurnAndEachResultItsOwn) {
  EXPECT_THAT(
      TurnsOf(Message(R"("system":"", "messages":[
      {"role":"user","content":"a"},
      {"role":"user","content":[{"type":"text","text":"b"}]},
      {"role":"assistant","content":[{"type":"thinking","thinking":"c","signature":""}]},
      {"role":"assistant","content":"d"},
      {"role":"user","content":[{"type":"tool_result","tool_use_id":"1"},
          {"type":"tool_result","tool_use_id":"2","is_error":true,"content":"e"}]},
      {"role":"system","content":"f"}])")),
      ElementsAre("user: a\nb", "assistant: d [c]", "tool: ", "tool: Error: e", "system: f"));
}

TEST(MessagesRequest, OnlyAFinalAssistantMessageIsContinued) {
  const std::string prefill = R"("messages":[{"role":"assistant","content":"a"}])";
  EXPECT_TRUE(ChatOf(Message(prefill)).continue_final_message);
  EXPECT_FALSE(
      ChatOf(Message(prefill + R"(,"continue_final_message":false)")).continue_final_message);
  EXPECT_FALSE(ChatOf(Message(R"("system":"s")")).continue_final_message);
}

TEST(MessagesRequest, WhatCannotBeDoneIsRefusedByNameEvenIfUnknownFieldsAreIgnored) {
  const auto block = [](const char* role, const char* json) {
    return fmt::format(R"("messages":[{{"role":"{}","content":[{}]}}])", role, json);
  };
  const Refusals refusals = {
      {"max_tokens", R"("max_tokens":null)"},
      {"n", R"("n":2)"},
      {"include_reasoning", R"("include_reasoning":false)"},
      {"container", R"("container":"c")"},
      {"mcp_servers", R"("mcp_servers":[{}])"},
      {"thinking.type", R"("thinking":{"type":"between_tools"})"},
      {"context_management.edits[0].type",
       R"("context_management":{"edits":[{"type":"compact"}]})"},
      {"tools[0].type", R"("tools":[{"type":"bash_20250124","name":"bash"}])"},
      {"tools[0].input_schema", R"("tools":[{"name":"f"}])"},
      {"tool_choice", R"("tool_choice":"auto")"},
      {"tool_choice.name", R"("tool_choice":{"type":"tool"})"},
      {"system[0].type", R"("system":[{"type":"document"}])"},
      {"messages[0].role", block("tool", "")},
      {"messages[0].content[0].type", block("user", R"({"type":"image"})")},
      {"messages[0].content[0].type", block("user", R"({"type":"tool_use"})")},
      {"messages[0].content[0].type", block("assistant", R"({"type":"redacted_thinking"})")},
      {"messages[0].content[0].input",
       block("assistant", R"({"type":"tool_use","id":"1","name":"f","input":"{}"})")},
      {"messages[0].content[0].content[0].type",
       block("user", R"({"type":"tool_result","tool_use_id":"1","content":[{"type":"image"}]})")},
  };
  for (const auto& [field, fields] : refusals) {
    EXPECT_EQ(FieldOf(Message(fields, /*ignore_unknown=*/true).status()), field) << fields;
  }
}

TEST(MessagesError, AFullQueueIsARateLimit) {
  JsonWriter json;
  anthropic::WriteError(json, ToHttpError(absl::ResourceExhaustedError("full"))).Resume();
  EXPECT_EQ(json.Take(),
            R"({"type":"error","error":{"type":"rate_limit_error","message":"full"}})");
}

}  // namespace
}  // namespace cistern
