// Converts values to text, the way Python writes them. Strings within a value keep their origin:
// authored or foreign (see text.h).
#pragma once

#include <optional>

#include "scheduler/text/jinja/text.h"

namespace cistern::jinja {

void AppendStr(TextBuilder& out, const Value& value);
void AppendRepr(TextBuilder& out, const Value& value);

// `str(value)`. A string is returned as it is.
Value ToText(Budget& budget, const Value& value);

// Marks the result `safe`, and leaves alone a string that already is.
Value EscapeHtml(Budget& budget, const Value& value);

// The arguments of `json.dumps`. The values are strings.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Value> indent;
  Value item_separator;
  Value key_separator;
};

Value ToJson(Budget& budget, const Value& value, const JsonStyle& style);

}  // namespace cistern::jinja
