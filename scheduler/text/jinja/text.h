// Strings that remember which of their bytes the template wrote. Only those may form a marker.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

// A string that counts as the template's own writing. Any other value built in C++ is foreign.
Value Authored(std::string text);

// A string of which only these parts do. They are sorted, and do not overlap.
Value PartlyAuthored(std::string text, std::vector<Span> parts);

// `part` must lie within `text.as_string()`. Copies nothing.
Value Substring(const Value& text, std::string_view part);

// Extends `left`'s buffer where it can, so that growing a string in a loop takes linear time. That
// invalidates views of `left`, though not values.
Value Concatenate(Budget& budget, const Value& left, const Value& right);

class TextBuilder {
 public:
  explicit TextBuilder(Budget& budget)
      : budget_(budget), text_(NewObject<TextObject>(budget, Kind::kString)) {}

  void AppendText(const Value& text);  // Each byte keeps its origin.
  void AppendForeign(std::string_view bytes) { Append(bytes, false); }
  void AppendAuthored(std::string_view bytes) { Append(bytes, true); }

  // Appends `bytes` with the origin of `original`, a character within `text.as_string()`.
  void AppendInPlaceOf(const Value& text, std::string_view original, std::string_view bytes);

  Budget& budget() { return budget_; }
  Value Finish();

 private:
  friend Value Concatenate(Budget& budget, const Value& left, const Value& right);
  TextBuilder(Budget& budget, Value text) : budget_(budget), text_(std::move(text)) {}

  TextObject& object() { return ValueAccess::Get<TextObject>(text_); }
  void MakeRoom(size_t more_bytes);
  void Append(std::string_view bytes, bool authored);
  void MarkAuthored(size_t begin, size_t end);

  Budget& budget_;
  Value text_;
};

// A foreign string.
Value MakeText(Budget& budget, std::string_view bytes);

}  // namespace cistern::jinja
