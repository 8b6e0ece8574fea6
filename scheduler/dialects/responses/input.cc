#include "scheduler/dialects/responses/input.h"

#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/typed_objects.h"

namespace cistern::responses {
namespace {

using Type = JsonValue::Type;

// A reply has an item for its reasoning, its text and each call. When they are sent back, they make
// one message again.
class InputReader {
 public:
  explicit InputReader(ChatBuilder& builder) : builder_(builder) {}

  absl::Status Read(Fields& item) {
    const bool follows_answer = std::exchange(follows_answer_, false);
    // Without a type, it is a message or, if it has only an id, a reference to a stored item.
    const bool has_only_id = item.size() == 1 && !item.Take("id").is(Type::kNull);
    std::string type = has_only_id ? "item_reference" : "message";
    item.Read("type", type);
    item.Ignore({"id", "status"});
    item.AllowNeutral({"caller"}, {R"({"type":"direct"})"});
    if (type == "message") return ReadMessage(item, follows_answer);
    if (type == "reasoning") return ReadReasoning(item);
    if (type == "function_call") return ReadCall(item);
    if (type == "function_call_output") return ReadResult(item);
    return UnsupportedType(item, type,
                           "message, reasoning, function_call and function_call_output");
  }

 private:
  absl::Status ReadMessage(Fields& item, bool follows_answer) {
    std::string role = TakeRequiredString(item, "role");
    item.Ignore({"phase"});
    ASSIGN_OR_RETURN(std::string text, ToText(item.Take("content"), item, "content"));
    follows_answer_ = role == "assistant";
    if (follows_answer_ && !follows_answer) return builder_.AddAssistantText(std::move(text));
    return builder_.AddMessage(std::move(role), std::move(text));
  }

  // Some clients keep only the summary. It then stands in for the reasoning.
  absl::Status ReadReasoning(Fields& item) {
    const JsonValue content = item.Take("content");
    const JsonValue summary = item.Take("summary");
    const bool has_content = content.CountItems() > 0;
    if (has_content || summary.CountItems() > 0) item.Ignore({"encrypted_content"});
    item.Refuse({"encrypted_content"}, {"null", R"("")"});
    const auto read_part = [&](Fields& part) {
      part.Refuse({"type"}, {R"("reasoning_text")", R"("summary_text")"});
      return builder_.AddReasoning(TakeRequiredString(part, "text"));
    };
    RETURN_IF_ERROR(ReadObjects(item, "content", content, read_part));
    return has_content ? absl::OkStatus() : ReadObjects(item, "summary", summary, read_part);
  }

  absl::Status ReadCall(Fields& item) {
    item.Ignore({"parsed_arguments"});  // OpenAI's client adds it to a reply.
    item.AllowNeutral({"async"}, {"false"});
    return builder_.AddToolCall({.id = TakeRequiredString(item, "call_id"),
                                 .name = TakeRequiredString(item, "name"),
                                 .arguments = TakeRequiredString(item, "arguments")});
  }

  absl::Status ReadResult(Fields& item) {
    ToolResult result{.call_id = TakeRequiredString(item, "call_id")};
    item.Read("name", result.name);
    ASSIGN_OR_RETURN(result.content, ToText(item.Take("output"), item, "output"));
    return builder_.AddToolResult(std::move(result));
  }

  ChatBuilder& builder_;
  bool follows_answer_ = false;  // Whether the last item was an assistant's message.
};

}  // namespace

absl::Status ReadInput(Fields& body, ChatBuilder& builder) {
  std::string instructions;
  body.Read("instructions", instructions);
  if (!instructions.empty()) RETURN_IF_ERROR(builder.AddMessage("system", std::move(instructions)));

  const JsonValue input = body.Take("input");
  if (input.is(Type::kNull)) return FieldError("input", "is required");
  if (input.is(Type::kString)) return builder.AddMessage("user", input.AsString());
  if (!input.is(Type::kArray)) return WrongType(input, "input", "a string or a list of items");
  InputReader reader(builder);
  return ReadObjects(body, "input", input, [&](Fields& item) { return reader.Read(item); });
}

}  // namespace cistern::responses
