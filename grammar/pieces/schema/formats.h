#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "grammar/pieces/text/counts.h"

namespace cistern::pieces {

// The usual spellings of a `format`. All are valid, but rare valid ones are left out.
struct Format {
  std::string regex;
  Counts length;
};

// None for a name that JSON Schema does not define, and for "regex".
std::optional<Format> FindFormat(std::string_view name);

}  // namespace cistern::pieces
