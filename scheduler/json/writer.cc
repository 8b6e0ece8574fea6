#include "scheduler/json/writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "common/utf8.h"

namespace cistern {
namespace {

// Escaping can make a slice six times as long.
constexpr size_t kSliceBytes = 128;

void AppendEscape(char32_t character, std::string& out) {
  constexpr std::u32string_view kCharacters = U"\"\\\n\r\t";
  constexpr std::string_view kLetters = "\"\\nrt";
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  out += '\\';
  if (const size_t index = kCharacters.find(character); index != std::u32string_view::npos) {
    out += kLetters[index];
    return;
  }
  out += 'u';
  for (int shift = 12; shift >= 0; shift -= 4) out += kHexDigits[(character >> shift) & 0xF];
}

bool NeedsEscape(char32_t character) {
  return character < 0x20 || character == '"' || character == '\\' || character == 0x85 ||
         character == 0x2028 || character == 0x2029;
}

}  // namespace

JsonWriter& JsonWriter::Key(std::string_view key) { return String(key).Raw(":"); }

JsonWriter& JsonWriter::Int(int64_t number) {
  std::array<char, 24> digits;
  return Literal({digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr});
}

JsonWriter& JsonWriter::Number(double number) {
  if (!std::isfinite(number)) return Null();
  std::array<char, 32> digits;
  const std::string_view text(digits.data(),
                              std::to_chars(digits.begin(), digits.end(), number).ptr);
  Literal(text);
  if (text.find_first_of(".e") == std::string_view::npos) text_ += ".0";
  return *this;
}

JsonWriter& JsonWriter::AddToString(std::string_view text) {
  while (!text.empty()) {
    // Most text is ASCII that needs no escape, so that is copied a run at a time.
    const auto is_plain = [](uint8_t byte) { return byte < 0x80 && !NeedsEscape(byte); };
    const size_t num_plain = std::ranges::find_if_not(text, is_plain) - text.begin();
    text_ += text.substr(0, num_plain);
    text.remove_prefix(num_plain);
    if (text.empty()) break;
    const std::string_view before = text;
    const char32_t character = PopFirstCharacter(text);
    if (NeedsEscape(character)) {
      AppendEscape(character, text_);
    } else {
      text_ += before.substr(0, before.size() - text.size());
    }
  }
  return *this;
}

JsonWriter& JsonWriter::Raw(std::string_view text) {
  text_ += text;
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::Open(char opener) {
  if (std::exchange(needs_comma_, false)) text_ += ',';
  text_ += opener;
  return *this;
}

JsonWriter& JsonWriter::Close(char closer) {
  text_ += closer;
  needs_comma_ = true;
  return *this;
}

JsonWriter& JsonWriter::Literal(std::string_view text) {
  if (std::exchange(needs_comma_, true)) text_ += ',';
  text_ += text;
  return *this;
}

ReplyCoroutine AddToLongString(JsonWriter& json, std::string_view text) {
  while (!text.empty()) {
    if (json.full()) co_yield Progress::kMore;
    size_t size = std::min(text.size(), kSliceBytes);
    while (size < text.size() && IsContinuationByte(text[size])) ++size;
    json.AddToString(text.substr(0, size));
    text.remove_prefix(size);
  }
}

ReplyCoroutine WriteLongString(JsonWriter& json, std::string_view text) {
  json.BeginString();
  co_yield AddToLongString(json, text);
  json.EndString();
}

ReplyCoroutine WriteTokenIds(JsonWriter& json, std::span<const TokenId> tokens) {
  json.BeginArray();
  for (const TokenId token : tokens) {
    if (json.full()) co_yield Progress::kMore;
    json.Int(token);
  }
  json.EndArray();
}

}  // namespace cistern
