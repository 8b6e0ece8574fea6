#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

inline constexpr int kMaxJsonDepth = 32;

// A value in a JSON text that has been checked. It is a view of that text, which must outlive it.
// No tree is built, since one can take tens of times the text's size: reading allocates only the
// strings that are asked for.
class JsonValue {
 public:
  enum class Type : uint8_t { kNull, kBool, kNumber, kString, kArray, kObject };
  class Iterator;

  // Accepts RFC 8259, in valid UTF-8 and at most `max_depth` deep. An error is a FieldError that
  // names the top-level member that holds the mistake, or else "body".
  static absl::StatusOr<JsonValue> Parse(std::string_view text, int max_depth = kMaxJsonDepth);

  JsonValue() = default;  // Null.

  Type type() const;
  bool is(Type wanted) const { return type() == wanted; }
  std::string_view text() const { return text_; }

  // The value must have the matching type.
  bool AsBool() const { return text_ == "true"; }
  double AsDouble() const;                    // Infinite if it is too large.
  void AppendString(std::string& out) const;  // Appends fewer bytes than text() has.
  std::string AsString() const;

  // Unset unless this is a number that is written as an integer and fits.
  std::optional<int64_t> AsInt() const;
  std::optional<uint64_t> AsUnsigned() const;

  // An array's items in one pass, for long prompts of token ids. Unset unless every item is a
  // number of at most nine digits, with no sign or fraction.
  std::optional<std::vector<int32_t>> AsIds() const;

  // An array's items, or an object's values. Anything else has none. Each increment scans one item.
  Iterator begin() const;
  static std::default_sentinel_t end() { return {}; }
  size_t CountItems() const;

 private:
  explicit JsonValue(std::string_view text) : text_(text) {}

  std::string_view text_ = "null";
};

class JsonValue::Iterator {
 public:
  JsonValue operator*() const { return value_; }
  JsonValue key() const { return key_; }  // In an object, the string that names the value.
  Iterator& operator++();
  bool operator==(std::default_sentinel_t) const { return rest_.empty(); }

 private:
  friend class JsonValue;
  explicit Iterator(std::string_view container);

  JsonValue TakeValue();

  std::string_view rest_;  // From the end of the value to the container's closing bracket.
  JsonValue key_;
  JsonValue value_;
};

// Whether JsonValue::Parse failed because the text is nested deeper than `max_depth`.
bool IsJsonTooDeep(const absl::Status& status);

}  // namespace cistern
