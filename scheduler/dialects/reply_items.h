// For APIs whose reply is a list, such as Anthropic's content blocks: a choice as items that each
// begin, get their text, and end before the next one begins.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/engine/request/choice_reader.h"
#include "scheduler/json/writer.h"
#include "scheduler/text/reply/json_copier.h"

namespace cistern {

struct ReplyItem {
  enum class Kind : uint8_t { kReasoning, kAnswer, kCall };

  Kind kind = Kind::kAnswer;
  int index = -1;  // Counts the choice's items.
  std::string call_id;
  std::string tool_name;

  // Whether it has ended without being cut short. A whole call's text is a JSON object.
  bool is_whole = false;
};

// Reads a request's only choice from its start. The request must outlive it. Not thread-safe.
class ItemReader {
 public:
  enum class Step : uint8_t { kBegin, kText, kEnd };

  explicit ItemReader(const ValidRequest& request) : reader_(request, 0) {}
  ItemReader(const ItemReader&) = delete;
  ItemReader& operator=(const ItemReader&) = delete;

  static int64_t MemoryBytes(const ValidRequest& request);

  // `output` is all of the choice, or its next part, and must last while its steps are taken. The
  // caller may add to it between them.
  void Read(const ChoiceOutput& output);

  // Unset if the output has no more.
  std::optional<Step> Next();

  // Skips to the beginning of the next item, and returns whether there is one.
  bool NextItem();

  const ReplyItem& item() const { return item_; }
  std::string_view text() const { return text_; }  // Of a kText step, until the next step.

  // Set once the choice has ended, by the time of its last kEnd step.
  const std::optional<FinishEvent>& finish() const { return finish_; }

 private:
  std::optional<OutputEvent> NextEvent();
  Step OnText(const OutputEvent& event, ReplyItem::Kind kind, std::string_view text);
  Step OnCall(const ToolCallEvent& call);
  Step Begin(ReplyItem::Kind kind);
  Step End();

  ChoiceReader reader_;
  const ChoiceOutput* output_ = nullptr;
  size_t num_read_tokens_ = 0;
  ChoiceOutput batch_;  // A copy of the tokens that `events_` reads, as `output_` may reallocate.
  std::optional<OutputEvents> events_;
  std::optional<OutputEvent> put_back_;  // An event that takes more than one step.

  ReplyItem item_;
  bool in_item_ = false;
  std::string_view text_;
  JsonCopier arguments_;  // Only to tell whether they are whole.
  std::optional<FinishEvent> finish_;
};

// Whether the choice was stopped while the model had more to say.
inline bool IsCutShort(const Finish& finish) {
  return finish.reason == FinishReason::kLength || finish.reason == FinishReason::kAbort;
}

// Writes the rest of the current item as one string.
ReplyCoroutine WriteItemText(JsonWriter& json, ItemReader& items);

// Adds whole characters of a valid JSON text, as JsonWriter::Raw does, but on one line.
ReplyCoroutine AddRawJson(JsonWriter& json, std::string_view text);

}  // namespace cistern
