#include "scheduler/text/jinja/unicode.h"

#include <utf8proc.h>

#include <array>
#include <cstring>

#include "common/utf8.h"

namespace cistern::jinja {
namespace {

bool InCategories(char32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(character));
  return first <= category && category <= last;
}

}  // namespace

bool IsSpace(char32_t character) {
  if (character < 0x80) {
    return (character >= '\t' && character <= '\r') || (character >= 0x1C && character <= ' ');
  }
  return character == 0x85 || InCategories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool IsPrintable(char32_t character) {
  return character == ' ' || InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool IsLetter(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool IsDigit(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_ND);
}

bool IsLower(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_LL, UTF8PROC_CATEGORY_LL);
}

bool IsUpper(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LU);
}

bool IsCased(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

bool IsLineBreak(char32_t character) {
  return std::u32string_view(U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029").find(character) !=
         std::u32string_view::npos;
}

std::string InCase(char32_t character, Case wanted) {
  const auto code = static_cast<int32_t>(character);
  std::string out;
  if (wanted == Case::kLower) {
    if (character == U'İ') return "i\u0307";
    AppendCharacter(utf8proc_tolower(code), out);
    return out;
  }
  // The lower-case letters that have no single capital are those that fold to several letters.
  std::array<int32_t, 4> folded{};
  int boundary = 0;
  utf8proc_ssize_t count = 0;
  if (IsLower(character)) {
    count =
        utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, &boundary);
  }
  if (count < 2) {
    folded[0] = code;
    count = 1;
  }
  for (int i = 0; i < count; ++i) {
    const int32_t in_title = i == 0 ? utf8proc_totitle(folded[i]) : folded[i];
    AppendCharacter(wanted == Case::kUpper ? utf8proc_toupper(folded[i]) : in_title, out);
  }
  return out;
}

std::string_view WithoutLeadingSpace(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && IsSpace(PopFirstCharacter(rest));)
    text = rest;
  return text;
}

std::string_view WithoutTrailingSpace(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && IsSpace(PopLastCharacter(rest));) text = rest;
  return text;
}

size_t OffsetOfCharacter(std::string_view text, int64_t index) {
  size_t offset = index < 0 ? text.size() : 0;
  for (; index < 0 && offset > 0; --offset) index += IsContinuationByte(text[offset - 1]) ? 0 : 1;
  for (; index > 0 && offset < text.size(); ++offset) {
    index -= offset + 1 < text.size() && IsContinuationByte(text[offset + 1]) ? 0 : 1;
  }
  return offset;
}

size_t FindText(std::string_view text, std::string_view needle) {
  if (needle.empty()) return 0;
  if (text.empty()) return std::string_view::npos;
  const void* found = memmem(text.data(), text.size(), needle.data(), needle.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

}  // namespace cistern::jinja
