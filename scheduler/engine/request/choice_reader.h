// Turns a choice's tokens into the events that replies are written from. Streams and whole replies
// both use it, over every transport, so they cannot disagree about the text:
//
//   const EventHandlers handlers{[&](const TextEvent& event) { ... },
//                                [&](const FinishEvent& event) { ... }};
//   OutputEvents events = reader.Read(output);
//   while (const std::optional<OutputEvent> event = events.Next()) std::visit(handlers, *event);
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "scheduler/engine/request/choice_output.h"
#include "scheduler/engine/request/valid_request.h"
#include "scheduler/text/text_stream.h"

namespace cistern {

// More of the answer. Text that may still become a character or a stop string is held back.
struct TextEvent {
  std::string_view text;  // Valid UTF-8, and never empty. It lasts until the next event is read.
};

// More of the reasoning, which comes before the answer and any call. Its text is as TextEvent's.
struct ReasoningEvent {
  std::string_view text;
};

// A tool call begins. The views last until the next event is read.
struct ToolCallEvent {
  int index = 0;  // Counts the choice's calls.
  std::string_view id;
  std::string_view name;
};

// More of the latest call's arguments. Together they are the text of a JSON object, unless the
// choice is cut short.
struct ToolArgumentsEvent {
  int index = 0;
  std::string_view text;  // As TextEvent's.
};

// A choice's last event.
struct FinishEvent : Finish {
  std::optional<std::string_view> stop_string;  // Set if one ended it. A view into the request.
  int num_reasoning_tokens = 0;                 // Among those generated.
};

using OutputEvent =
    std::variant<TextEvent, ReasoningEvent, ToolCallEvent, ToolArgumentsEvent, FinishEvent>;

// A visitor with one handler for each kind of event. Give it no catch-all handler: a new kind of
// event must fail to compile until every writer deals with it.
template <typename... Handlers>
struct EventHandlers : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
EventHandlers(Handlers...) -> EventHandlers<Handlers...>;

class ChoiceReader;

// The events of one ChoiceOutput. Each is made when it is asked for, so a long output's text is
// never held whole.
class OutputEvents {
 public:
  // Unset once there are no more.
  std::optional<OutputEvent> Next();

 private:
  friend class ChoiceReader;
  OutputEvents(ChoiceReader& reader, const ChoiceOutput& output)
      : reader_(reader), unread_tokens_(output.tokens), unread_finish_(output.finish) {}

  std::optional<OutputEvent> NextOfPlainReply();
  std::optional<OutputEvent> NextOfSplitReply();

  ChoiceReader& reader_;
  std::span<const TokenId> unread_tokens_;
  std::optional<Finish> unread_finish_;
  std::string text_;
};

// Reads one choice from its start. The request must outlive it. Not thread-safe.
class ChoiceReader {
 public:
  ChoiceReader(const ValidRequest& request, int choice);
  ChoiceReader(ChoiceReader&&) noexcept;
  ChoiceReader& operator=(ChoiceReader&&) noexcept;
  ~ChoiceReader();

  // The most that one reader holds, itself included.
  static int64_t MemoryBytes(const ValidRequest& request);

  // `output` is all of the choice, or its next part. It and the reader must outlive the result.
  // Take all of one part's events before reading the next part.
  OutputEvents Read(const ChoiceOutput& output) { return {*this, output}; }

  // In place of Read, for the step loop: takes the next token, and makes no events. Returns true
  // once the answer has a stop string in it. Reasoning and calls are not searched.
  bool FindsStopString(TokenId token);

 private:
  friend class OutputEvents;
  struct Split;

  TextStream answer_;
  std::unique_ptr<Split> split_;  // Null if all of the text is the answer.
  bool has_constraint_;
};

// The heap that a request's ReplyRules hold, if it has any.
int64_t ReplyRulesBytes(const ValidRequest& request);

}  // namespace cistern
