#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/ids.h"
#include "common/utf8.h"
#include "scheduler/text/reply/call_parser.h"
#include "scheduler/text/reply/matchers.h"
#include "scheduler/text/reply/reply_parts.h"
#include "scheduler/text/reply/reply_rules.h"
#include "scheduler/text/text_stream.h"

namespace cistern {

// As TextStream, for a reply that may have reasoning and calls. Its parts are valid UTF-8, and do
// not depend on how the text is cut into tokens. Only the answer is searched for stop strings.
//
// Not thread-safe. Both rules must outlive it, and must not be moved.
class ReplyParser {
 public:
  ReplyParser(const ReplyRules& rules, const TextRules& text_rules);

  // The most that one holds, itself included, and the most heap that one token adds to `parts`.
  static int64_t MemoryBytes(const ReplyRules& rules, const TextRules& text_rules);

  // Adds the parts that are now certain. Does nothing once a stop string has matched.
  void Append(TokenId token, ReplyParts& parts);

  // Ends the reply, and gives up what is held. Does nothing if it is called again.
  void Flush(ReplyParts& parts);

  std::optional<std::string_view> stop_string() const { return answer_.stop_string(); }
  bool has_whole_calls() const { return calls_.has_whole_calls(); }
  int num_reasoning_tokens() const { return num_reasoning_tokens_; }  // With its markers.

 private:
  enum class State : uint8_t {
    kBeforeReasoning,
    kFirstSpaces,  // At the start of the reasoning.
    kReasoning,
    kLastSpaces,  // Between the reasoning and the answer.
    kAfterReasoning,
  };

  bool IsMarkup(std::string_view special_token) const;
  void AppendCharacters(std::string_view text, ReplyParts& parts);
  void Feed(char byte);
  void BeginAnswer(std::string_view text);
  void Release(ReplyParts& parts);

  const ReplyRules* rules_;
  const TextRules* text_rules_;
  Utf8Stream utf8_;
  State state_ = State::kAfterReasoning;
  MarkerFinder marker_;
  std::string_view gap_;  // What is left of ReasoningSyntax::gap.
  CallParser calls_;
  ReplyParts unsearched_;  // Made from the latest character.
  TextStream answer_;
  int num_tokens_ = 0;
  int num_reasoning_tokens_ = 0;
};

}  // namespace cistern
