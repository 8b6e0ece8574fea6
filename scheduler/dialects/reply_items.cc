#include "scheduler/dialects/reply_items.h"

#include <algorithm>
#include <span>
#include <utility>
#include <variant>

#include "common/units.h"
#include "common/utf8.h"

namespace cistern {
namespace {

using Kind = ReplyItem::Kind;

constexpr size_t kBatchTokens = 32;

}  // namespace

int64_t ItemReader::MemoryBytes(const ValidRequest& request) {
  // The kibibyte is for a batch of tokens, and a call's id and name.
  return int64_t{sizeof(ItemReader)} + kKiB + ChoiceReader::MemoryBytes(request);
}

void ItemReader::Read(const ChoiceOutput& output) {
  output_ = &output;
  num_read_tokens_ = 0;
}

std::optional<ItemReader::Step> ItemReader::Next() {
  const std::optional<OutputEvent> event = NextEvent();
  if (!event) return std::nullopt;
  const EventHandlers handlers{
      [&](const ReasoningEvent& more) { return OnText(more, Kind::kReasoning, more.text); },
      [&](const TextEvent& more) { return OnText(more, Kind::kAnswer, more.text); },
      [&](const ToolArgumentsEvent& more) { return OnText(more, Kind::kCall, more.text); },
      [&](const ToolCallEvent& call) { return OnCall(call); },
      [&](const FinishEvent& finish) {
        finish_ = finish;
        return End();
      }};
  const Step step = std::visit(handlers, *event);
  if (item_.index < 0) return std::nullopt;  // The choice is empty.
  return step;
}

bool ItemReader::NextItem() {
  while (const std::optional<Step> step = Next()) {
    if (step == Step::kBegin) return true;
  }
  return false;
}

std::optional<OutputEvent> ItemReader::NextEvent() {
  if (put_back_) return std::exchange(put_back_, std::nullopt);
  while (!finish_) {
    if (std::optional<OutputEvent> event = events_ ? events_->Next() : std::nullopt) return event;
    const auto unread = std::span(output_->tokens).subspan(num_read_tokens_);
    if (unread.empty() && !output_->finish) break;
    const auto tokens = unread.first(std::min(unread.size(), kBatchTokens));
    num_read_tokens_ += tokens.size();
    batch_.tokens.assign(tokens.begin(), tokens.end());
    if (tokens.size() == unread.size()) batch_.finish = output_->finish;
    events_.emplace(reader_.Read(batch_));
  }
  return std::nullopt;
}

ItemReader::Step ItemReader::OnText(const OutputEvent& event, Kind kind, std::string_view text) {
  if (!in_item_ || item_.kind != kind) {
    put_back_ = event;
    return in_item_ ? End() : Begin(kind);
  }
  if (kind == Kind::kCall) {
    std::string unused_copy;
    for (const char byte : text) arguments_.Feed(byte, unused_copy);
  }
  text_ = text;
  return Step::kText;
}

ItemReader::Step ItemReader::OnCall(const ToolCallEvent& call) {
  if (in_item_) {
    put_back_ = call;
    return End();
  }
  arguments_ = {};
  item_.call_id = call.id;
  item_.tool_name = call.name;
  return Begin(Kind::kCall);
}

ItemReader::Step ItemReader::Begin(Kind kind) {
  in_item_ = true;
  item_.kind = kind;
  item_.is_whole = false;
  ++item_.index;
  return Step::kBegin;
}

ItemReader::Step ItemReader::End() {
  in_item_ = false;
  item_.is_whole =
      item_.kind == Kind::kCall ? arguments_.is_whole() : !(finish_ && IsCutShort(*finish_));
  return Step::kEnd;
}

ReplyCoroutine WriteItemText(JsonWriter& json, ItemReader& items) {
  json.BeginString();
  while (items.Next() == ItemReader::Step::kText) co_yield AddToLongString(json, items.text());
  json.EndString();
}

// Valid JSON has line breaks only between its values, and Unicode's line separators, which the
// writer escapes, only in its strings.
ReplyCoroutine AddRawJson(JsonWriter& json, std::string_view text) {
  while (!text.empty()) {
    if (json.full()) co_yield Progress::kMore;
    const std::string_view before = text;
    const char32_t character = PopFirstCharacter(text);
    const std::string_view bytes = before.substr(0, before.size() - text.size());
    if (bytes.size() > 1) {
      json.AddToString(bytes);
    } else if (character != '\n' && character != '\r') {
      json.Raw(bytes);
    }
  }
}

}  // namespace cistern
