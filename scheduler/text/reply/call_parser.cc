#include "scheduler/text/reply/call_parser.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

namespace cistern {
namespace {

using Kind = ReplyPart::Kind;

bool IsNameByte(char byte) {
  return absl::ascii_isalnum(byte) || byte == '_' || byte == '-' || byte == '.' || byte == ':';
}

}  // namespace

CallParser::CallParser(const ReplyRules& rules) : rules_(&rules), syntax_(rules.calls) {
  if (syntax_ == nullptr) return;
  opener_ = MarkerFinder(syntax_->open);
  state_ = rules.is_constrained || syntax_->may_be_bare ? State::kFirst : State::kText;
}

void CallParser::Feed(char byte, ReplyParts& parts) {
  if (state_ == State::kArguments) {
    FeedArguments(byte, parts);
  } else if (!is_in_call()) {
    FeedText(byte, parts);
  } else if (markup_.size() >= kMaxMarkupBytes || !FeedMarkup(byte, parts)) {
    ReadMarkupAsText(parts);
    Feed(byte, parts);
  }
}

void CallParser::Flush(ReplyParts& parts) {
  if (state_ == State::kArguments) FlushArguments(parts);
  if (state_ != State::kTail) AddAnswer(markup_, parts);
  if (opener_.is_in_marker() || num_calls_ == 0) AddAnswer(opener_.Take(), parts);
  markup_.clear();
  state_ = State::kOnlyText;
}

void CallParser::FeedText(char byte, ReplyParts& parts) {
  if (state_ == State::kOnlyText) {
    AddAnswer({&byte, 1}, parts);
    return;
  }
  if (num_calls_ > 0 && !has_answer_ && !opener_.is_in_marker() && absl::ascii_isspace(byte))
    return;

  const bool is_bare =
      state_ == State::kFirst && syntax_->may_be_bare && byte == '{' && !opener_.is_in_marker();
  std::string text;
  if (is_bare || opener_.Feed(byte, text)) {
    markup_ = opener_.Take();
    num_opener_bytes_ = markup_.size();
    Enter(State::kHead);
    if (is_bare) Feed(byte, parts);
  } else if (state_ == State::kFirst && !text.empty()) {
    text += opener_.Take();
    state_ = State::kOnlyText;
  }
  AddAnswer(text, parts);
}

// Returns false, without taking the byte, if it cannot be part of a call.
bool CallParser::FeedMarkup(char byte, ReplyParts& parts) {
  const bool is_space = absl::ascii_isspace(byte);
  if (state_ == State::kName && IsNameByte(byte)) {
    name_ += byte;
  } else if (state_ == State::kName && !(is_space && name_.empty())) {
    if (!std::ranges::binary_search(rules_->tool_names, name_)) return false;
    Enter(State::kMiddle);
    return FeedMarkup(byte, parts);
  } else if (state_ == State::kBeforeArguments && !is_space) {
    if (byte != (syntax_->style == ArgumentStyle::kXml ? '<' : '{')) return false;
    BeginCall(parts);
    FeedArguments(byte, parts);
    return true;
  } else if (!is_space) {
    return FeedPhrase(byte);
  }
  markup_ += byte;
  return true;
}

bool CallParser::FeedPhrase(char byte) {
  const PhraseMatcher::Result result = phrase_.Feed(byte);
  if (result == PhraseMatcher::Result::kNeither) return false;
  markup_ += byte;
  if (result == PhraseMatcher::Result::kMore) return true;
  if (state_ == State::kMiddle) {
    Enter(State::kBeforeArguments);
  } else if (state_ == State::kHead || result == PhraseMatcher::Result::kSecond) {
    Enter(State::kName);
  } else {
    markup_.clear();
    state_ = TextState();
  }
  return true;
}

void CallParser::FeedArguments(char byte, ReplyParts& parts) {
  std::string json;
  const bool is_taken = std::visit([&](auto& each) { return each.Feed(byte, json); }, arguments_);
  AddPart(Kind::kArguments, json, parts);
  if (std::visit([](const auto& each) { return each.is_whole(); }, arguments_)) {
    ++num_whole_calls_;
    Enter(State::kTail);
  } else if (!is_taken) {
    FlushArguments(parts);
    state_ = TextState();
    Feed(byte, parts);
  }
}

void CallParser::Enter(State state) {
  state_ = state;
  if (state == State::kHead) {
    phrase_ = PhraseMatcher(syntax_->head);
    if (syntax_->head[0].empty()) Enter(State::kName);
  } else if (state == State::kName) {
    name_.clear();
  } else if (state == State::kMiddle) {
    phrase_ = PhraseMatcher(syntax_->middle);
    if (syntax_->middle[0].empty()) Enter(State::kBeforeArguments);
  } else if (state == State::kTail) {
    phrase_ = PhraseMatcher(syntax_->close, syntax_->next);
    if (syntax_->close[0].empty()) state_ = TextState();
  }
}

void CallParser::BeginCall(ReplyParts& parts) {
  AddPart(Kind::kCall, name_, parts);
  ++num_calls_;
  markup_.clear();
  num_opener_bytes_ = 0;
  state_ = State::kArguments;
  if (syntax_->style == ArgumentStyle::kXml) {
    AddPart(Kind::kArguments, "{", parts);
    arguments_ = XmlCopier(rules_->parameter_types, name_);
  } else {
    arguments_ = JsonCopier(syntax_->quote);
  }
}

void CallParser::FlushArguments(ReplyParts& parts) {
  std::string json;
  std::visit([&](auto& each) { each.Flush(json); }, arguments_);
  AddPart(Kind::kArguments, json, parts);
}

// What follows the opener is read again, since another call may begin in it.
void CallParser::ReadMarkupAsText(ReplyParts& parts) {
  const std::string markup = std::exchange(markup_, {});
  const size_t num_opener_bytes = std::exchange(num_opener_bytes_, 0);
  state_ = TextState();
  AddAnswer(std::string_view(markup).substr(0, num_opener_bytes), parts);
  for (const char byte : std::string_view(markup).substr(num_opener_bytes)) Feed(byte, parts);
}

void CallParser::AddAnswer(std::string_view text, ReplyParts& parts) {
  has_answer_ = has_answer_ || !text.empty();
  AddPart(Kind::kAnswer, text, parts);
}

CallParser::State CallParser::TextState() const {
  const bool is_first_only = rules_->is_constrained || syntax_->may_be_bare;
  return is_first_only && num_calls_ == 0 ? State::kOnlyText : State::kText;
}

}  // namespace cistern
