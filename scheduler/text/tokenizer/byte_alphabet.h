// A byte-level tokenizer.json spells each byte as one visible character: itself in Latin-1 if that
// is visible, and otherwise one from U+0100 on. A space is "Ġ".
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace cistern::tokenizer {

std::string SpellBytes(std::string_view bytes);

// `spelling` is valid UTF-8. Gives nothing if it has a character that stands for no byte.
std::optional<std::string> ReadSpelling(std::string_view spelling);

// A tokenizer with byte fallback spells a byte as "<0x0A>".
std::string SpellFallbackByte(char byte);
std::optional<char> ReadFallbackByte(std::string_view spelling);

}  // namespace cistern::tokenizer
