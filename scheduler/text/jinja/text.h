// Strings that track the origin of each byte. A byte is "authored" if it comes from the template or
// from a trusted variable such as bos_token, and "foreign" otherwise, as in a user's message. Only
// authored bytes may be encoded as special tokens, so a message cannot forge one.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

// A string that is all authored. Any other string built in C++ is foreign.
Value Authored(std::string text);

// A string in which only `parts` are authored. They are sorted, and do not overlap.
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
  void ReserveMore(size_t more_bytes);
  void Append(std::string_view bytes, bool authored);
  void MarkAuthored(size_t begin, size_t end);

  Budget& budget_;
  Value text_;
};

// A foreign string.
Value MakeText(Budget& budget, std::string_view bytes);

}  // namespace cistern::jinja
