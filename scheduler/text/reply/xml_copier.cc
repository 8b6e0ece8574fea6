#include "scheduler/text/reply/xml_copier.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

#include "scheduler/text/reply/syntax.h"

namespace cistern {
namespace {

constexpr std::string_view kBeginParameter = "<parameter=";
constexpr std::string_view kEndParameter = "</parameter>";

}  // namespace

XmlCopier::XmlCopier(const ParameterTypes& types, std::string_view tool)
    : parameter_types_(&types),
      tool_(ParameterTypes::HashFor(tool)),
      end_of_string_(kEndParameter, /*max_spaces=*/1) {
  ExpectTag();
}

bool XmlCopier::Feed(char byte, std::string& out) {
  switch (state_) {
    case State::kTag:
      return FeedTag(byte, out);
    case State::kKey:
      if (byte == '>') {
        out += "\": ";
        state_ = State::kBeforeValue;
      } else {
        key_.Add({&byte, 1});
        AppendEscaped({&byte, 1}, out);
      }
      return true;
    case State::kBeforeValue:
      BeginValue(out);
      return byte == '\n' || Feed(byte, out);
    case State::kTrial:
      FeedTrial(byte, out);
      return true;
    case State::kJson:
      return FeedJson(byte, out);
    case State::kString:
      FeedString(byte, out);
      return true;
    case State::kWhole:
      break;
  }
  return false;
}

void XmlCopier::Flush(std::string& out) {
  if (state_ == State::kTrial && TrialHasAllowedType()) {
    out += trial_copy_;
    state_ = State::kJson;
  }
  if (state_ == State::kTrial) ReadTrialAsString(out);
  if (state_ == State::kJson) json_.Flush(out);
  AppendEscaped(end_of_string_.Take(), out);
}

void XmlCopier::ExpectTag() {
  tag_ = PhraseMatcher({kBeginParameter}, {kEndOfXmlArguments});
  state_ = State::kTag;
}

bool XmlCopier::FeedTag(char byte, std::string& out) {
  const PhraseMatcher::Result result = tag_.Feed(byte);
  if (result == PhraseMatcher::Result::kFirst) {
    out += std::exchange(has_parameter_, true) ? ", \"" : "\"";
    key_ = tool_;
    state_ = State::kKey;
  } else if (result == PhraseMatcher::Result::kSecond) {
    out += '}';
    state_ = State::kWhole;
  }
  return result != PhraseMatcher::Result::kNeither;
}

void XmlCopier::BeginValue(std::string& out) {
  types_ = parameter_types_->Find(key_);
  json_ = JsonCopier();
  is_after_json_ = false;
  tag_ = PhraseMatcher({kEndParameter});
  trial_.clear();
  trial_copy_.clear();
  state_ = State::kTrial;
  if (types_ == kStringType) ReadTrialAsString(out);
}

void XmlCopier::FeedTrial(char byte, std::string& out) {
  trial_ += byte;
  const bool is_json = FeedJson(byte, trial_copy_);
  const bool has_ended = state_ != State::kTrial;
  const bool has_begun = !std::ranges::all_of(trial_copy_, absl::ascii_isspace);
  // JSON may have the closing tag in a string, but not at the start of a line. The trial ends there
  // either way, so that it never holds what follows the value.
  const bool has_open_quote = !has_ended && trial_.ends_with("\n</parameter>");
  const bool must_decide =
      has_ended || trial_.ends_with(kEndParameter) || trial_.size() >= kMaxTrialBytes;
  if (!is_json || has_open_quote || ((has_begun || must_decide) && !TrialHasAllowedType())) {
    ReadTrialAsString(out);
  } else if (must_decide) {
    out += trial_copy_;
    if (!has_ended) state_ = State::kJson;
  }
}

bool XmlCopier::TrialHasAllowedType() const {
  const auto first = std::ranges::find_if_not(trial_copy_, absl::ascii_isspace);
  if (first == trial_copy_.end()) return false;
  JsonTypes types = TypesBeginningWith(*first) & ~kStringType;  // A string's quotes are its text.
  if (trial_copy_.find_first_of(".eE") != std::string::npos) types &= ~kIntegerType;
  // A value that is no string is nearer to what its parameter wants as JSON of any type.
  return (types & ((types_ & kStringType) != 0 ? types_ : kAnyType)) != 0;
}

void XmlCopier::ReadTrialAsString(std::string& out) {
  out += '"';
  state_ = State::kString;
  for (const char byte : std::exchange(trial_, {})) FeedString(byte, out);
}

bool XmlCopier::FeedJson(char byte, std::string& out) {
  if (!is_after_json_ && json_.Feed(byte, out)) return true;
  is_after_json_ = true;
  if (!json_.is_whole()) return false;
  const PhraseMatcher::Result result = tag_.Feed(byte);
  if (result == PhraseMatcher::Result::kFirst) ExpectTag();
  return result != PhraseMatcher::Result::kNeither;
}

void XmlCopier::FeedString(char byte, std::string& out) {
  std::string text;
  const bool has_ended = end_of_string_.Feed(byte, text);
  if (has_ended) {
    // Of the white space before the tag, only one line end belongs to the markup.
    const char first = end_of_string_.Take().front();
    if (first != '\n' && absl::ascii_isspace(first)) text += first;
  }
  AppendEscaped(text, out);
  if (!has_ended) return;
  out += '"';
  ExpectTag();
}

}  // namespace cistern
