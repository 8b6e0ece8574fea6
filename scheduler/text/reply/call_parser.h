#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "scheduler/text/reply/json_copier.h"
#include "scheduler/text/reply/matchers.h"
#include "scheduler/text/reply/reply_parts.h"
#include "scheduler/text/reply/reply_rules.h"
#include "scheduler/text/reply/xml_copier.h"

namespace cistern {

// Splits what follows the reasoning into an answer and calls, a byte at a time. It needs no grammar
// to have been enforced: what looked like a call, and turns out to be none, is part of the answer.
class CallParser {
 public:
  // The most markup that is held until a call is certain, with its tool's name.
  static constexpr size_t kMaxMarkupBytes = 320;

  // The rules must outlive it.
  explicit CallParser(const ReplyRules& rules);

  void Feed(char byte, ReplyParts& parts);

  // Ends the reply, and gives up what is held.
  void Flush(ReplyParts& parts);

  bool is_in_call() const { return state_ >= State::kHead; }
  bool looks_for_call() const { return state_ == State::kFirst || state_ == State::kText; }

  // Whether there have been calls, and none has arguments that break off.
  bool has_whole_calls() const { return num_calls_ > 0 && num_whole_calls_ == num_calls_; }

 private:
  // The states from kHead are the parts of CallSyntax.
  enum class State : uint8_t {
    kOnlyText,  // No call can come.
    kFirst,     // A call can come now, or never.
    kText,      // A call can come anywhere.
    kHead,
    kName,
    kMiddle,
    kBeforeArguments,
    kArguments,
    kTail,  // `next` or `close`.
  };

  void FeedText(char byte, ReplyParts& parts);
  bool FeedMarkup(char byte, ReplyParts& parts);
  bool FeedPhrase(char byte);
  void FeedArguments(char byte, ReplyParts& parts);

  // Goes on to a state, or past it if this syntax has nothing there.
  void Enter(State state);

  void BeginCall(ReplyParts& parts);
  void FlushArguments(ReplyParts& parts);
  void ReadMarkupAsText(ReplyParts& parts);
  void AddAnswer(std::string_view text, ReplyParts& parts);
  State TextState() const;

  const ReplyRules* rules_;
  const CallSyntax* syntax_;
  State state_ = State::kOnlyText;
  MarkerFinder opener_;
  PhraseMatcher phrase_;
  std::string markup_;           // What has been read of the call outside its arguments.
  size_t num_opener_bytes_ = 0;  // The start of `markup_`.
  std::string name_;
  std::variant<JsonCopier, XmlCopier> arguments_;
  bool has_answer_ = false;
  int num_calls_ = 0;
  int num_whole_calls_ = 0;
};

}  // namespace cistern
