#include "scheduler/text/reply/reply_parser.h"

#include <absl/strings/ascii.h>

#include <algorithm>

namespace cistern {
namespace {

using Kind = ReplyPart::Kind;

}  // namespace

ReplyParser::ReplyParser(const ReplyRules& rules, const TextRules& text_rules)
    : rules_(&rules), text_rules_(&text_rules), calls_(rules), answer_(text_rules) {
  if (rules.thinking == Thinking::kOver) return;
  gap_ = rules.reasoning->gap;
  if (rules.thinking == Thinking::kPossible) {
    marker_ = MarkerFinder(rules.reasoning->open);
    state_ = State::kBeforeReasoning;
  } else {
    marker_ = MarkerFinder(rules.reasoning->close);
    state_ = rules.thinking == Thinking::kOpened ? State::kFirstSpaces : State::kReasoning;
  }
}

int64_t ReplyParser::MemoryBytes(const ReplyRules& rules, const TextRules& text_rules) {
  // A token can release all that is held, with its own bytes. A broken byte becomes three, and an
  // escaped one six. Strings and vectors double as they grow.
  size_t held_bytes = 4 * MarkerFinder::kMaxSpaces;
  if (rules.calls != nullptr) held_bytes += 2 * CallParser::kMaxMarkupBytes;
  if (rules.calls != nullptr && rules.calls->style == ArgumentStyle::kXml) {
    held_bytes += 7 * XmlCopier::kMaxTrialBytes;
  }
  size_t stop_bytes = 0;
  for (const std::string& stop : text_rules.options().stop) {
    stop_bytes = std::max(stop_bytes, stop.size());
  }
  const int64_t token_bytes =
      int64_t{rules.calls != nullptr ? 6 : 3} * text_rules.tokenizer().max_token_bytes();
  return static_cast<int64_t>(sizeof(ReplyParser) + 16 * sizeof(ReplyPart)) +
         text_rules.stream_bytes() +
         2 * (static_cast<int64_t>(2 * held_bytes + stop_bytes) + token_bytes);
}

void ReplyParser::Append(TokenId token, ReplyParts& parts) {
  if (stop_string()) return;
  ++num_tokens_;
  answer_.CountToken();
  if (state_ == State::kFirstSpaces || state_ == State::kReasoning) {
    num_reasoning_tokens_ = num_tokens_;
  }

  const Tokenizer& tokenizer = text_rules_->tokenizer();
  const std::string_view bytes = tokenizer.TokenBytes(token);
  std::string text;
  if (!text_rules_->options().skip_special_tokens || !tokenizer.IsSpecial(token) ||
      IsMarkup(bytes)) {
    utf8_.Append(bytes, text);
    AppendCharacters(text, parts);
  } else if (state_ != State::kFirstSpaces && state_ != State::kReasoning) {
    answer_.AppendSkippedToken(token, text);
    AddPart(Kind::kAnswer, text, parts);
  }
}

void ReplyParser::Flush(ReplyParts& parts) {
  std::string text;
  utf8_.Flush(text);
  AppendCharacters(text, parts);
  if (stop_string()) return;
  if (state_ == State::kBeforeReasoning) BeginAnswer(marker_.Take());
  AddPart(Kind::kReasoning, marker_.Take(), unsearched_);
  calls_.Flush(unsearched_);
  Release(parts);
  text.clear();
  answer_.Flush(text);
  AddPart(Kind::kAnswer, text, parts);
}

// Whether a special token means something here, so that it must not be skipped.
bool ReplyParser::IsMarkup(std::string_view special_token) const {
  if (state_ == State::kFirstSpaces || state_ == State::kReasoning) {
    return special_token == rules_->reasoning->close;
  }
  if (state_ == State::kBeforeReasoning && rules_->reasoning->open.starts_with(special_token)) {
    return true;
  }
  return calls_.is_in_call() || (calls_.looks_for_call() && special_token == rules_->calls->open);
}

void ReplyParser::AppendCharacters(std::string_view text, ReplyParts& parts) {
  while (!text.empty() && !stop_string()) {
    for (const char byte : PopFirstCharacterBytes(text)) Feed(byte);
    Release(parts);
  }
}

void ReplyParser::Feed(char byte) {
  std::string text;
  switch (state_) {
    case State::kBeforeReasoning:
      if (marker_.Feed(byte, text)) {
        marker_ = MarkerFinder(rules_->reasoning->close);
        num_reasoning_tokens_ = num_tokens_;
        state_ = State::kFirstSpaces;
      } else if (!text.empty()) {
        BeginAnswer(text + marker_.Take());
      }
      return;
    case State::kFirstSpaces:
      if (absl::ascii_isspace(byte)) return;
      state_ = State::kReasoning;
      [[fallthrough]];
    case State::kReasoning:
      if (marker_.Feed(byte, text)) {
        marker_.Take();
        state_ = State::kLastSpaces;
      }
      AddPart(Kind::kReasoning, text, unsearched_);
      return;
    case State::kLastSpaces:
      // A constrained answer may itself begin with white space, so its grammar writes just the gap.
      if (rules_->is_constrained && gap_.starts_with(byte)) {
        gap_.remove_prefix(1);
      } else if (rules_->is_constrained || !absl::ascii_isspace(byte)) {
        BeginAnswer({&byte, 1});
      }
      return;
    case State::kAfterReasoning:
      calls_.Feed(byte, unsearched_);
  }
}

void ReplyParser::BeginAnswer(std::string_view text) {
  state_ = State::kAfterReasoning;
  for (const char byte : text) calls_.Feed(byte, unsearched_);
}

// Passes the new parts on, and the answer's through the search for stop strings.
void ReplyParser::Release(ReplyParts& parts) {
  for (const ReplyPart& part : unsearched_) {
    if (stop_string()) break;
    std::string answer;
    if (part.kind == Kind::kAnswer) answer_.AppendCharacters(part.text, answer);
    if (part.kind == Kind::kCall) answer_.Flush(answer);  // No stop string spans a call.
    AddPart(Kind::kAnswer, answer, parts);
    if (part.kind != Kind::kAnswer) AddPart(part.kind, part.text, parts);
  }
  unsearched_.clear();
}

}  // namespace cistern
