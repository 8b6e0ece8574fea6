#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

namespace cistern {

// Windows programs, such as PowerShell and Notepad, may start UTF-8 text with this.
inline constexpr std::string_view kByteOrderMark = "\uFEFF";

// Strict: overlong forms, surrogates and values past U+10FFFF are invalid.
bool IsValidUtf8(std::string_view text);

// Puts one U+FFFD in place of each broken character or stray byte, as the Unicode Standard
// recommends and as Python and Rust do.
std::string ToValidUtf8(std::string_view bytes);

// Does what ToValidUtf8 does, for bytes that arrive in pieces. A character that is still incomplete
// is held back until its last byte comes.
class Utf8Stream {
 public:
  void Append(std::string_view bytes, std::string& out);

  // Gives up on an incomplete character, which becomes U+FFFD.
  void Flush(std::string& out);

 private:
  std::string incomplete_;  // At most three bytes.
};

// The functions below need text that is known to be valid.

constexpr bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

inline size_t CountCharacters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuationByte);
}

// Removes a character from one end of `text`, which is not empty, and returns it.
char32_t PopFirstCharacter(std::string_view& text);
char32_t PopLastCharacter(std::string_view& text);

// As PopFirstCharacter, but returns the character's bytes.
inline std::string_view PopFirstCharacterBytes(std::string_view& text) {
  const std::string_view whole = text;
  PopFirstCharacter(text);
  return whole.substr(0, whole.size() - text.size());
}

void AppendCharacter(char32_t character, std::string& out);

}  // namespace cistern
