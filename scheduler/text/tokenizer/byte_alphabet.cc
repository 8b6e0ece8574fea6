#include "scheduler/text/tokenizer/byte_alphabet.h"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <cstdint>

#include "common/utf8.h"

namespace cistern::tokenizer {
namespace {

constexpr std::array<char32_t, 256> kLetterOfByte = [] {
  std::array<char32_t, 256> letters{};
  char32_t next_stand_in = 0x100;
  for (char32_t byte = 0; byte < letters.size(); ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = is_visible ? byte : next_stand_in++;
  }
  return letters;
}();

constexpr int16_t kNoByte = -1;

constexpr auto kByteOfLetter = [] {
  std::array<int16_t, kLetterOfByte[0xAD] + 1> bytes{};
  bytes.fill(kNoByte);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[kLetterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string SpellBytes(std::string_view bytes) {
  std::string spelling;
  spelling.reserve(2 * bytes.size());
  for (const uint8_t byte : bytes) AppendCharacter(kLetterOfByte[byte], spelling);
  return spelling;
}

std::optional<std::string> ReadSpelling(std::string_view spelling) {
  std::string bytes(CountCharacters(spelling), '\0');
  for (char& byte : bytes) {
    const char32_t letter = PopFirstCharacter(spelling);
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] == kNoByte) return std::nullopt;
    byte = static_cast<char>(kByteOfLetter[letter]);
  }
  return bytes;
}

std::string SpellFallbackByte(char byte) {
  return fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte));
}

std::optional<char> ReadFallbackByte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) {
    return std::nullopt;
  }
  uint8_t byte = 0;
  const char* end = &spelling.back();
  if (std::from_chars(&spelling[3], end, byte, 16).ptr != end) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace cistern::tokenizer
