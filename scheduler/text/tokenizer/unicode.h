// Properties of characters, as the `tokenizers` library sees them. Its parts follow different
// versions of Unicode: 9 for normal forms and marks, 8 for punctuation, 16 in patterns and 17 for
// numbers and case. utf8proc and PCRE2 follow yet others, and the tables here make up the gaps.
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

// What Unicode 15 and 16 added, in order.
std::span<const CharacterRange> RecentCharacters();

// True of every mark, and every character that decomposes, that came after Unicode 9.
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
