// Writes the JSON of XGrammar's structural tags, which Grammar::structure holds.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/ids.h"

namespace cistern::structure {

// Empty stands for the empty text.
using Format = std::string;

// A string in JSON or in EBNF.
std::string Quoted(std::string_view text);

Format Text(std::string_view text);
Format Token(TokenId token);
Format AnyTokenBut(std::span<const TokenId> tokens);
Format Regex(std::string_view pattern);
Format Piece(size_t index);

// Text that has none of `excluded` in it.
Format AnyText(std::span<const std::string_view> excluded, std::optional<int64_t> max_tokens = {});

Format Sequence(std::vector<Format> parts);
Format OneOf(const std::vector<Format>& choices);
Format Optional(const Format& content);
Format ZeroOrMore(const Format& content);
Format OneOrMore(const Format& content);

}  // namespace cistern::structure
