#include "scheduler/text/chat/chat_builder.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/field_error.h"
#include "scheduler/text/chat/tool_calls.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

std::string_view FieldText(const ChatMessage& message, std::string_view name) {
  const jinja::Value* value = jinja::Find(message.other_fields, name);
  return value == nullptr ? "(missing)" : value->as_string();
}

TEST(ChatBuilder, AnAssistantsPartsMakeOneMessageInAnyOrder) {
  ChatBuilder builder(kKiB);
  for (const absl::Status& status :
       {builder.AddMessage("user", "Hi"), builder.AddToolCall({"a", "f", "{"}),
        builder.AddReasoning("one"), builder.AddAssistantText("Well"), builder.AddReasoning("two"),
        builder.AddToolCall({"b", "g", R"({"x":1})"}), builder.AddToolResult({"b", "21"}),
        builder.AddAssistantText("Done")}) {
    EXPECT_THAT(status, IsOk());
  }
  const Chat chat = std::move(builder).Finish().value();
  ASSERT_EQ(chat.messages.size(), 4);
  EXPECT_EQ(chat.messages[1].content, "Well");
  EXPECT_EQ(FieldText(chat.messages[1], "reasoning_content"), "one\ntwo");
  EXPECT_EQ(ToolCallsOf(chat.messages[1]).size(), 2);
  EXPECT_EQ(FieldText(chat.messages[2], "tool_call_id"), "b");
  EXPECT_TRUE(chat.messages[3].other_fields.empty());

  ASSERT_EQ(chat.parsed_arguments.size(), 1);  // The first call's are not JSON, and stay text.
  EXPECT_EQ(chat.parsed_arguments[0].call, 1);
  EXPECT_EQ(jinja::Find(chat.parsed_arguments[0].object.as_dict(), "x")->as_int(), 1);
}

TEST(ChatBuilder, RefusesASchemaThatIsNoObjectAndTooManyTools) {
  const std::string deep = R"({"a":)" + std::string(40, '[') + std::string(40, ']') + "}";
  for (const std::string& schema : {std::string("[]"), std::string("{"), deep}) {
    EXPECT_EQ(FieldOf(ChatBuilder(kKiB).AddTool({.parameters = schema, .field = "mine"})), "mine");
  }
  ChatBuilder builder(kKiB);
  for (int i = 0; i < kMaxTools; ++i) ASSERT_THAT(builder.AddTool({.name = "f"}), IsOk());
  EXPECT_THAT(builder.AddTool({.name = "f"}), FailsWith("tools: has more than 512"));
}

}  // namespace
}  // namespace cistern
