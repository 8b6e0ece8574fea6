// Classifies and converts characters as Python does. All text here is valid UTF-8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace cistern::jinja {

bool IsSpace(char32_t character);
bool IsPrintable(char32_t character);
bool IsLetter(char32_t character);
bool IsDigit(char32_t character);
bool IsLower(char32_t character);
bool IsUpper(char32_t character);
bool IsCased(char32_t character);
bool IsLineBreak(char32_t character);

enum class Case : uint8_t { kLower, kUpper, kTitle };

// Converts a character to a case. The result may be longer: "ß" in upper case is "SS".
std::string InCase(char32_t character, Case wanted);

std::string_view WithoutLeadingSpace(std::string_view text);
std::string_view WithoutTrailingSpace(std::string_view text);

// The byte at which a character starts, counted from the end if negative. Clamped to the text.
size_t OffsetOfCharacter(std::string_view text, int64_t index);

// As std::string_view::find, but linear in the worst case.
size_t FindText(std::string_view text, std::string_view needle);

}  // namespace cistern::jinja
