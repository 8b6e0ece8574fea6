#include "scheduler/text/reply/json_copier.h"

#include <absl/strings/ascii.h>

#include <utility>

#include "scheduler/json/writer.h"

namespace cistern {
namespace {

constexpr bool IsOneOf(char byte, std::string_view bytes) {
  return bytes.find(byte) != std::string_view::npos;
}

// Each as it may be written, and in JSON, which is as long.
constexpr std::pair<std::string_view, std::string_view> kWords[] = {
    {"true", "true"}, {"false", "false"}, {"null", "null"},
    {"True", "true"}, {"False", "false"}, {"None", "null"}};

}  // namespace

void AppendEscaped(std::string_view text, std::string& out) {
  for (const char& byte : text) {
    if (absl::ascii_iscntrl(byte) || byte == '"' || byte == '\\') {
      out += JsonWriter().AddToString({&byte, 1}).Take();
    } else {
      out += byte;
    }
  }
}

bool JsonCopier::Feed(char byte, std::string& out) {
  if (state_ <= State::kAfterValue) return FeedBetweenValues(byte, out);
  if (state_ == State::kWord) return FeedWord(byte, out);
  if (state_ <= State::kRawString) return FeedString(byte, out);
  if (FeedNumber(byte, out)) return true;
  if (!NumberMayEnd()) return false;
  const State in_number = std::exchange(state_, State::kAfterValue);
  if (FeedBetweenValues(byte, out)) return true;
  state_ = in_number;
  return false;
}

void JsonCopier::Flush(std::string& out) {
  if (state_ == State::kEscape) out += '\\';
  AppendEscaped(end_of_raw_string_.Take(), out);
}

bool JsonCopier::FeedBetweenValues(char byte, std::string& out) {
  if (is_whole()) return false;
  if (IsOneOf(byte, " \t\r\n")) return Copy(byte, state_, out);

  const bool in_object = depth_ > 0 && is_object_[depth_ - 1];
  const bool may_close =
      state_ == State::kAfterValue || state_ == State::kFirstItem || state_ == State::kFirstKey;
  if (may_close && byte == (in_object ? '}' : ']')) {
    --depth_;
    return Copy(byte, State::kAfterValue, out);
  }
  switch (state_) {
    case State::kAfterValue:
      return byte == ',' && Copy(byte, in_object ? State::kKey : State::kValue, out);
    case State::kColon:
      return byte == ':' && Copy(byte, State::kValue, out);
    case State::kKey:
    case State::kFirstKey:
      return BeginKey(byte, out);
    default:
      return BeginValue(byte, out);
  }
}

bool JsonCopier::BeginValue(char byte, std::string& out) {
  if (byte == '{' || byte == '[') {
    if (depth_ == kMaxDepth) return false;
    is_object_[depth_++] = byte == '{';
    return Copy(byte, byte == '{' ? State::kFirstKey : State::kFirstItem, out);
  }
  if (byte == '-') return Copy(byte, State::kMinus, out);
  if (absl::ascii_isdigit(byte)) return Copy(byte, byte == '0' ? State::kZero : State::kDigit, out);
  for (const auto& [word, copy] : kWords) {
    if (byte != word.front()) continue;
    word_ = word;
    word_copy_ = copy;
    state_ = State::kWord;
    return FeedWord(byte, out);
  }
  return BeginString(byte, /*is_key=*/false, out);
}

bool JsonCopier::BeginKey(char byte, std::string& out) {
  if (BeginString(byte, /*is_key=*/true, out)) return true;
  if (quote_.empty() || IsOneOf(byte, "{}[],:")) return false;
  Copy('"', State::kBareKey, out);
  return FeedString(byte, out);
}

bool JsonCopier::BeginString(char byte, bool is_key, std::string& out) {
  is_key_ = is_key;
  if (byte == '"' || byte == '\'') {
    end_of_string_ = byte;
    return Copy('"', State::kString, out);
  }
  if (!quote_.starts_with(byte)) return false;
  word_ = quote_.substr(1);
  return Copy('"', State::kWord, out);
}

bool JsonCopier::FeedWord(char byte, std::string& out) {
  if (byte != word_.front()) return false;
  word_.remove_prefix(1);
  if (word_.empty()) state_ = word_copy_.empty() ? State::kRawString : State::kAfterValue;
  if (!word_copy_.empty()) {
    out += word_copy_.front();
    word_copy_.remove_prefix(1);
  }
  return true;
}

bool JsonCopier::FeedString(char byte, std::string& out) {
  switch (state_) {
    case State::kEscape:
      if (byte == '\'') return Copy(byte, State::kString, out);
      out += '\\';
      num_hex_digits_ = 0;
      if (byte == 'u') return Copy(byte, State::kHexDigits, out);
      if (IsOneOf(byte, "\"\\/bfnrt")) return Copy(byte, State::kString, out);
      Copy('\\', State::kString, out);
      break;
    case State::kHexDigits:
      return absl::ascii_isxdigit(byte) &&
             Copy(byte, ++num_hex_digits_ == 4 ? State::kString : state_, out);
    case State::kBareKey:
      if (byte != ':') break;
      out += '"';
      return Copy(byte, State::kValue, out);
    case State::kRawString: {
      std::string text;
      const bool has_ended = end_of_raw_string_.Feed(byte, text);
      AppendEscaped(text, out);
      if (has_ended) EndString(out);
      return true;
    }
    default:
      if (byte == '\\') state_ = State::kEscape;
      if (byte == end_of_string_) EndString(out);
      if (state_ != State::kString) return true;
  }
  AppendEscaped({&byte, 1}, out);
  return true;
}

void JsonCopier::EndString(std::string& out) {
  end_of_raw_string_.Take();
  Copy('"', is_key_ ? State::kColon : State::kAfterValue, out);
}

bool JsonCopier::FeedNumber(char byte, std::string& out) {
  const bool in_integer = state_ == State::kZero || state_ == State::kDigit;
  if (byte == '.') return in_integer && Copy(byte, State::kPoint, out);
  if (byte == 'e' || byte == 'E') {
    return (in_integer || state_ == State::kFractionDigit) && Copy(byte, State::kExponent, out);
  }
  if (byte == '+' || byte == '-') {
    return state_ == State::kExponent && Copy(byte, State::kExponentSign, out);
  }
  if (!absl::ascii_isdigit(byte) || state_ == State::kZero) return false;
  if (state_ >= State::kExponent) return Copy(byte, State::kExponentDigit, out);
  if (state_ >= State::kPoint) return Copy(byte, State::kFractionDigit, out);
  return Copy(byte, state_ == State::kMinus && byte == '0' ? State::kZero : State::kDigit, out);
}

bool JsonCopier::NumberMayEnd() const {
  return state_ == State::kZero || state_ == State::kDigit || state_ == State::kFractionDigit ||
         state_ == State::kExponentDigit;
}

bool JsonCopier::Copy(char byte, State next, std::string& out) {
  out += byte;
  state_ = next;
  return true;
}

}  // namespace cistern
