// Attributes, items, slices, iteration and length. Each function throws Error where Jinja would
// raise.
#pragma once

#include <cstdint>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

// `object.name` tries an attribute and then a key; `object[key]` tries them the other way round.
// What is missing is undefined.
Value GetAttribute(Budget& budget, const Value& object, const Value& name);
Value GetItem(Budget& budget, const Value& object, const Value& key);

// Pass None for a bound that was left out.
Value GetSlice(Budget& budget, const Value& object, const Value& start, const Value& stop,
               const Value& step);

// The items that a loop over the value would visit. Read the result with `as_list`.
Value Iterate(Budget& budget, const Value& value);

// A dict's (key, value) tuples, in a list or an iterator.
Value ItemsOf(Budget& budget, const Dict& dict, Kind kind);

int64_t Length(Budget& budget, const Value& value);

}  // namespace cistern::jinja
