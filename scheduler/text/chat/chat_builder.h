#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "scheduler/json/reader.h"
#include "scheduler/text/chat/chat.h"
#include "scheduler/text/chat/template_values.h"

namespace cistern {

// A call that the assistant made earlier in the chat.
struct PastCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON text. A model wrote it, so it need not be valid.
};

struct ToolResult {
  std::string call_id;
  std::string content;
  std::string name;  // The tool's. It may be empty: ChatEncoder finds it from the call.
};

// Builds a Chat in the one form that every API shares, so that a conversation gives the same tokens
// however it arrives. It counts what each part will take before it makes that part, and holds at
// most 2 * body_bytes + 4 MiB with the text that it is given. Past that, a call is OUT_OF_RANGE.
class ChatBuilder {
 public:
  // Errors about messages name `field`, which must outlive the builder.
  explicit ChatBuilder(int64_t body_bytes, std::string_view field = "messages");

  // Optional, before the first message. With it, about twice as many short messages fit.
  absl::Status ReserveMessages(size_t count);

  absl::Status AddMessage(std::string role, std::optional<std::string> content);
  absl::Status AddToolResult(ToolResult result);

  // Adds to the last message if it has this role, and else begins one.
  absl::Status AddText(std::string_view role, std::string text);

  // These add to the last message if it is an assistant's, and else begin one. Their order plays no
  // part. Several texts of one kind are joined with newlines.
  absl::Status AddAssistantText(std::string text);
  absl::Status AddReasoning(std::string text);
  absl::Status AddToolCall(PastCall call);

  // Gives the last message one more field, for the template to read as it is.
  absl::Status AddField(std::string_view name, JsonValue value);
  absl::Status AddField(std::string_view name, std::string text);

  // Refuses more than kMaxTools, and `parameters` that are not a JSON object. The validator checks
  // the rest.
  absl::Status AddTool(Tool tool);

  // `kwargs` is an object, from the request's `field`.
  absl::Status SetTemplateKwargs(JsonValue kwargs, std::string_view field);

  // Counts heap that the caller holds while it builds.
  absl::Status Spend(size_t bytes) { return values_.Spend(bytes); }

  // The caller then sets the plain fields, such as tool_use.choice and reasoning_effort.
  absl::StatusOr<Chat> Finish() &&;

 private:
  template <typename Item>
  absl::Status MakeRoom(std::vector<Item>& items, int64_t item_bytes);

  absl::Status Join(std::optional<std::string>& joined, std::string text);
  absl::Status AddValue(std::string_view name, const jinja::Value& value);
  absl::Status OpenMessage(std::string_view role);
  absl::Status CloseMessage();
  absl::Status ParseArguments();

  int64_t body_bytes_;
  std::string_view field_;
  TemplateValueReader values_;
  Chat chat_;

  // Parts of the last message. A template's values cannot grow, so these wait until it is closed.
  std::optional<std::string> reasoning_;
  jinja::List calls_;
};

}  // namespace cistern
