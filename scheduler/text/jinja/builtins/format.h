// Python's two kinds of string formatting. Only their common features are supported, and an error
// names any other.
#pragma once

#include <span>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

// `pattern % arguments`: %s, %r, %%, and %d and %f with a width, zero padding and a precision.
Value FormatWithPercent(Budget& budget, const Value& pattern, std::span<const Value> arguments);

// `pattern.format(...)`: {}, {0}, {name}, {{ and }}.
Value FormatWithBraces(const Value& pattern, const Call& call);

}  // namespace cistern::jinja
