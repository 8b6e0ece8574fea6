// The operations on strings that methods and filters share. Each keeps the origin of every byte.
#pragma once

#include <cstdint>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

enum class Ends : uint8_t { kLeft, kRight, kBoth };

// Removes any of `characters`, or white space if that is not a string.
Value Strip(Budget& budget, const Value& text, const Value& characters, Ends ends);

enum class Casing : uint8_t {
  kLower,
  kUpper,
  kCapitalized,
  kTitle,        // As `str.title`: a word is a run of cased letters.
  kTitleFilter,  // As Jinja's filter: a word follows a space, a hyphen or an opening bracket.
};

Value Recase(Budget& budget, const Value& text, Casing casing);

// A negative count replaces all.
Value Replace(Budget& budget, const Value& text, const Value& from, const Value& to, int64_t count);

Value SplitLines(Budget& budget, const Value& text, bool keep_ends);

// `str` of each item, with the separator between them.
Value Join(Budget& budget, const List& items, const Value& separator);

// Whether there is a cased letter, and every one passes the test.
bool AllCasedAre(Budget& budget, const Value& text, bool (*test)(char32_t));

}  // namespace cistern::jinja
