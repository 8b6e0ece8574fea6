#include "scheduler/json/reader.h"

#include <absl/strings/cord.h>
#include <absl/strings/numbers.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "common/field_error.h"
#include "common/utf8.h"
#include "scheduler/json/mistakes.h"

namespace cistern {
namespace {

constexpr std::string_view kEscapeLetters = "\"\\/bfnrt";
constexpr std::string_view kEscapedBytes = "\"\\/\b\f\n\r\t";

// A longer key is not repeated in an error.
constexpr size_t kMaxNamedKeyBytes = 64;

constexpr char kTooDeepPayload[] = "cistern/too-deep";

bool IsSpace(char byte) { return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'; }

bool IsDigit(char byte) { return byte >= '0' && byte <= '9'; }

void SkipSpace(std::string_view& text) {
  while (!text.empty() && IsSpace(text.front())) text.remove_prefix(1);
}

// Skips the bytes of a string that need no escape.
void SkipPlainBytes(std::string_view& text) {
  const auto is_plain = [](uint8_t byte) { return byte >= 0x20 && byte != '"' && byte != '\\'; };
  text = {std::ranges::find_if_not(text, is_plain), text.end()};
}

// This overload avoids a memcmp. It is called several times for each token id of a prompt.
bool Skip(std::string_view& text, char byte) {
  if (!text.starts_with(byte)) return false;
  text.remove_prefix(1);
  return true;
}

bool Skip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

template <typename Int>
std::optional<Int> ToInt(std::string_view digits, int base = 10) {
  Int number = 0;
  const auto [stop, error] = std::from_chars(digits.begin(), digits.end(), number, base);
  if (error != std::errc() || stop != digits.end()) return std::nullopt;
  return number;
}

std::optional<char32_t> TakeCodeUnit(std::string_view& text) {
  if (!Skip(text, "\\u") || text.size() < 4) return std::nullopt;
  const std::optional<uint16_t> unit = ToInt<uint16_t>(text.substr(0, 4), 16);
  text.remove_prefix(4);
  return unit;
}

// `text` starts with a backslash. Unset if the escape is malformed or is half a surrogate pair.
std::optional<char32_t> TakeEscape(std::string_view& text) {
  if (text.size() < 2) return std::nullopt;
  if (const size_t index = kEscapeLetters.find(text[1]); index != std::string_view::npos) {
    text.remove_prefix(2);
    return kEscapedBytes[index];
  }
  const std::optional<char32_t> high = TakeCodeUnit(text);
  if (!high || *high < 0xD800 || *high > 0xDFFF) return high;
  const std::optional<char32_t> low = TakeCodeUnit(text);
  if (*high > 0xDBFF || !low || *low < 0xDC00 || *low > 0xDFFF) return std::nullopt;
  return 0x10000 + ((*high - 0xD800) << 10) + (*low - 0xDC00);
}

// Walks a text once. Each Check function consumes what it names, or returns false.
class SyntaxChecker {
 public:
  SyntaxChecker(std::string_view text, int max_depth)
      : text_(text), rest_(text), max_depth_(max_depth) {}

  absl::Status CheckAll() {
    if (CheckValue(0) && (rest_.empty() || Fail("more follows the JSON value"))) {
      return absl::OkStatus();
    }
    const size_t offset = text_.size() - rest_.size();
    const std::string_view mistake = problem_.empty() ? NameJsonMistake(text_, offset) : "";
    absl::Status error = InvalidField(field_.empty() ? "body" : field_, "{} at byte {}{}{}",
                                      problem_.empty() ? "invalid JSON" : problem_, offset,
                                      mistake.empty() ? "" : ": ", mistake);
    if (too_deep_) error.SetPayload(kTooDeepPayload, absl::Cord());
    return error;
  }

 private:
  bool Fail(std::string problem) {
    problem_ = std::move(problem);
    return false;
  }

  // Also consumes the spaces around the value.
  bool CheckValue(int depth) {
    SkipSpace(rest_);
    if (!CheckBareValue(depth)) return false;
    SkipSpace(rest_);
    return true;
  }

  bool CheckBareValue(int depth) {
    if (!rest_.empty() && IsDigit(rest_.front())) return CheckNumber();
    if (rest_.starts_with('"')) return CheckString();
    if (Skip(rest_, '[')) return CheckItems(']', depth + 1);
    if (Skip(rest_, '{')) return CheckItems('}', depth + 1);
    return Skip(rest_, "null") || Skip(rest_, "true") || Skip(rest_, "false") || CheckNumber();
  }

  bool CheckItems(char closer, int depth) {
    too_deep_ = depth > max_depth_;
    if (too_deep_) return Fail(fmt::format("nested more than {} deep", max_depth_));
    SkipSpace(rest_);
    if (Skip(rest_, closer)) return true;
    do {
      if (closer == '}' && !CheckKey(depth)) return false;
      if (!CheckValue(depth)) return false;
      if (depth == 1) field_ = {};
    } while (Skip(rest_, ','));
    return Skip(rest_, closer);
  }

  bool CheckKey(int depth) {
    SkipSpace(rest_);
    const std::string_view start = rest_;
    if (!rest_.starts_with('"') || !CheckString()) return false;
    const std::string_view key = start.substr(1, start.size() - rest_.size() - 2);
    if (depth == 1 && key.size() <= kMaxNamedKeyBytes) field_ = key;
    SkipSpace(rest_);
    return Skip(rest_, ':');
  }

  bool CheckString() {
    const std::string_view start = rest_;
    rest_.remove_prefix(1);
    for (SkipPlainBytes(rest_); rest_.starts_with('\\'); SkipPlainBytes(rest_)) {
      if (!TakeEscape(rest_)) return Fail("an escape that is not valid Unicode");
    }
    if (!Skip(rest_, '"')) return false;
    return IsValidUtf8(start.substr(0, start.size() - rest_.size())) ||
           Fail("invalid UTF-8 in the string that ends");
  }

  bool CheckNumber() {
    Skip(rest_, '-');
    if (!Skip(rest_, '0') && !CheckDigits()) return false;
    if (Skip(rest_, '.') && !CheckDigits()) return false;
    if (!Skip(rest_, 'e') && !Skip(rest_, 'E')) return true;
    if (!Skip(rest_, '+')) Skip(rest_, '-');
    return CheckDigits();
  }

  bool CheckDigits() {
    const size_t size = rest_.size();
    while (!rest_.empty() && IsDigit(rest_.front())) rest_.remove_prefix(1);
    return rest_.size() < size;
  }

  std::string_view text_;
  std::string_view rest_;
  int max_depth_;
  bool too_deep_ = false;
  std::string_view field_;
  std::string problem_;  // Empty for a plain error of syntax.
};

// The next quote that has an even number of backslashes before it.
size_t FindClosingQuote(std::string_view text, size_t quote) {
  do {
    quote = text.find('"', quote + 1);
  } while ((quote - text.find_last_not_of('\\', quote - 1)) % 2 == 0);
  return quote;
}

// The size of the item that `text` starts with. The item must be valid, and inside a container.
size_t ItemSize(std::string_view text) {
  int depth = 0;
  for (size_t size = 0;; ++size) {
    // A bracket closes the container, so the search ends inside the text.
    if (depth > 0 && IsDigit(text[size])) size += std::strcspn(&text[size], "\"[]{}");
    const char byte = text[size];
    if (byte == '"') {
      size = FindClosingQuote(text, size);
    } else if (byte == '[' || byte == '{') {
      ++depth;
    } else if (byte == ']' || byte == '}') {
      if (depth-- == 0) return size;
    } else if (depth == 0 && (byte == ',' || byte == ':' || IsSpace(byte))) {
      return size;
    }
  }
}

}  // namespace

absl::StatusOr<JsonValue> JsonValue::Parse(std::string_view text, int max_depth) {
  RETURN_IF_ERROR(SyntaxChecker(text, max_depth).CheckAll());
  SkipSpace(text);
  while (IsSpace(text.back())) text.remove_suffix(1);
  return JsonValue(text);
}

bool IsJsonTooDeep(const absl::Status& status) {
  return status.GetPayload(kTooDeepPayload).has_value();
}

JsonValue::Type JsonValue::type() const {
  switch (text_.front()) {
    case 'n':
      return Type::kNull;
    case 't':
    case 'f':
      return Type::kBool;
    case '"':
      return Type::kString;
    case '[':
      return Type::kArray;
    case '{':
      return Type::kObject;
    default:
      return Type::kNumber;
  }
}

double JsonValue::AsDouble() const {
  double number = 0;
  return absl::SimpleAtod({text_.data(), text_.size()}, &number) ? number : 0;
}

void JsonValue::AppendString(std::string& out) const {
  std::string_view rest = text_.substr(1, text_.size() - 2);
  for (size_t plain = rest.find('\\'); plain != std::string_view::npos; plain = rest.find('\\')) {
    out += rest.substr(0, plain);
    rest.remove_prefix(plain);
    AppendCharacter(*TakeEscape(rest), out);
  }
  out += rest;
}

std::string JsonValue::AsString() const {
  std::string string;
  string.reserve(text_.size() - 2);
  AppendString(string);
  return string;
}

std::optional<int64_t> JsonValue::AsInt() const { return ToInt<int64_t>(text_); }

std::optional<uint64_t> JsonValue::AsUnsigned() const { return ToInt<uint64_t>(text_); }

std::optional<std::vector<int32_t>> JsonValue::AsIds() const {
  constexpr int32_t kNineDigits = 100'000'000;
  if (!is(Type::kArray)) return std::nullopt;
  std::vector<int32_t> ids;
  ids.reserve(std::min<size_t>(std::ranges::count(text_, ',') + 1, text_.size() / 2));
  for (const char* next = &text_[1]; *next != ']';) {
    if (*next == ',' || IsSpace(*next)) {
      ++next;
      continue;
    }
    if (!IsDigit(*next)) return std::nullopt;
    int32_t id = 0;
    for (; IsDigit(*next); ++next) {
      if (id >= kNineDigits) return std::nullopt;
      id = (10 * id) + (*next - '0');
    }
    ids.push_back(id);
  }
  return ids;
}

JsonValue::Iterator JsonValue::begin() const {
  return Iterator(is(Type::kArray) || is(Type::kObject) ? text_ : "[]");
}

size_t JsonValue::CountItems() const {
  size_t count = 0;
  for (Iterator item = begin(); item != end(); ++item) ++count;
  return count;
}

JsonValue::Iterator::Iterator(std::string_view container) : rest_(container.substr(1)) { ++*this; }

JsonValue::Iterator& JsonValue::Iterator::operator++() {
  SkipSpace(rest_);
  if (rest_.size() == 1) {
    rest_ = {};
    return *this;
  }
  if (rest_.ends_with('}')) key_ = TakeValue();
  value_ = TakeValue();
  return *this;
}

JsonValue JsonValue::Iterator::TakeValue() {
  while (IsSpace(rest_.front()) || rest_.front() == ',' || rest_.front() == ':') {
    rest_.remove_prefix(1);
  }
  const JsonValue value(rest_.substr(0, ItemSize(rest_)));
  rest_.remove_prefix(value.text_.size());
  return value;
}

}  // namespace cistern
