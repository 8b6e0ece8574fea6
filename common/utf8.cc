#include "common/utf8.h"

#include <cstddef>
#include <cstdint>

namespace cistern {
namespace {

constexpr std::string_view kReplacementCharacter = "\uFFFD";

enum class Validity : uint8_t { kWhole, kIncomplete, kBroken };

struct Character {
  Validity validity;
  size_t size;
};

constexpr size_t SizeFromLeadByte(uint8_t lead) {
  return lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

// Finds the longest prefix of `bytes` that is a character or could become one. Its size is at least
// 1. utf8proc does not report this size for a broken character, and replacing one needs it.
Character ScanCharacter(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {Validity::kWhole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Validity::kBroken, 1};

  // The second byte's range is what rules out overlong forms, surrogates and too large a value.
  uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t size = SizeFromLeadByte(lead);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Validity::kIncomplete, i};
    const uint8_t byte = bytes[i];
    if (byte < lowest || byte > highest) return {Validity::kBroken, i};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {Validity::kWhole, size};
}

size_t ValidPrefixSize(std::string_view bytes) {
  size_t size = 0;
  while (size < bytes.size()) {
    const Character character = ScanCharacter(bytes.substr(size));
    if (character.validity != Validity::kWhole) break;
    size += character.size;
  }
  return size;
}

}  // namespace

bool IsValidUtf8(std::string_view text) { return ValidPrefixSize(text) == text.size(); }

std::string ToValidUtf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  Utf8Stream stream;
  stream.Append(bytes, text);
  stream.Flush(text);
  return text;
}

void Utf8Stream::Append(std::string_view bytes, std::string& out) {
  while (!incomplete_.empty() && !bytes.empty()) {
    incomplete_ += bytes.front();
    const Validity validity = ScanCharacter(incomplete_).validity;
    if (validity == Validity::kBroken) {
      Flush(out);
      break;
    }
    bytes.remove_prefix(1);
    if (validity == Validity::kWhole) {
      out += incomplete_;
      incomplete_.clear();
    }
  }
  while (true) {
    const size_t valid = ValidPrefixSize(bytes);
    out += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty()) return;
    const Character character = ScanCharacter(bytes);
    if (character.validity == Validity::kIncomplete) {
      incomplete_ = bytes;
      return;
    }
    out += kReplacementCharacter;
    bytes.remove_prefix(character.size);
  }
}

void Utf8Stream::Flush(std::string& out) {
  if (!incomplete_.empty()) out += kReplacementCharacter;
  incomplete_.clear();
}

char32_t PopFirstCharacter(std::string_view& text) {
  const uint8_t lead = text[0];
  const size_t size = SizeFromLeadByte(lead);
  char32_t character = size == 1 ? lead : lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) character = character << 6 | (text[i] & 0x3F);
  text.remove_prefix(size);
  return character;
}

char32_t PopLastCharacter(std::string_view& text) {
  size_t begin = text.size() - 1;
  while (IsContinuationByte(text[begin])) --begin;
  std::string_view last = text.substr(begin);
  text.remove_suffix(last.size());
  return PopFirstCharacter(last);
}

void AppendCharacter(char32_t character, std::string& out) {
  if (character < 0x80) {
    out += static_cast<char>(character);
    return;
  }
  const int size = character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
  int shift = 6 * (size - 1);
  out += static_cast<char>(0xFF00 >> size | character >> shift);
  while (shift > 0) {
    shift -= 6;
    out += static_cast<char>(0x80 | (character >> shift & 0x3F));
  }
}

}  // namespace cistern
