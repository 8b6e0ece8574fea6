// Properties of characters, as the `tokenizers` library sees them. That library's parts follow
// different versions of Unicode: 9 for normal forms and marks, 8 for punctuation, 16 in patterns
// and 17 for numbers and case. utf8proc and PCRE2 follow yet other versions, so tables in
// unicode.cc correct the differences.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace cistern::tokenizer {

struct CharacterRange {
  char32_t first;
  char32_t last;
  std::string_view category;  // The general category, such as "Lu", where a table gives it.
};

// The characters that Unicode 15 and 16 added, sorted.
std::span<const CharacterRange> RecentCharacters();

// Whether a character was added after Unicode 9. Reliable only for marks, punctuation and
// characters that decompose.
bool IsAfterUnicode9(char32_t character);

bool IsWhitespace(char32_t character);
bool IsNumeric(char32_t character);
bool IsPunctuation(char32_t character);
bool IsMark(char32_t character);
bool IsWordCharacter(char32_t character);

void AppendLowercase(char32_t character, std::string& out);

std::string_view TrimLeadingWhitespace(std::string_view text);
std::string_view TrimTrailingWhitespace(std::string_view text);

}  // namespace cistern::tokenizer
