#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace cistern::jinja {

class Value;
struct Object;

using List = std::vector<Value>;

// In insertion order, with distinct keys: Dict{{"name", "add"}, {"arguments", List{1, 2.5}}}.
using Dict = std::vector<std::pair<Value, Value>>;

// Lists and dicts nested deeper than this lose their contents, and rendering refuses them. So any
// value can be walked and destroyed by recursion.
inline constexpr int kMaxValueDepth = 64;

// A Python value, as a template sees it. Copies share their contents. A value built by the
// constructors here never changes, so any number of threads can read it.
class Value {
 public:
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kList,
    kDict,
    // Only a template makes these.
    kUndefined,
    kTuple,
    kIterator,
    kNamespace,
    kLoop,
    kMacro,
    kFunction,
  };

  // NOLINTBEGIN(google-explicit-constructor): values are written as literals.
  Value() = default;  // None.
  template <std::integral Int>
  Value(Int number)
      : kind_(std::same_as<Int, bool> ? Kind::kBool : Kind::kInt),
        bits_(static_cast<int64_t>(number)) {}
  Value(double number);
  Value(std::string text);  // Under 4 GiB.
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items);
  Value(Dict entries);
  // NOLINTEND(google-explicit-constructor)

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool too_deep() const { return depth_ > kMaxValueDepth; }

  // Each accessor needs a value of its kind. A bool is also an int, and an int also a float.
  bool as_bool() const { return bits_ != 0; }
  int64_t as_int() const { return bits_; }
  double as_float() const;
  std::string_view as_string() const;
  const List& as_list() const;  // Also for a tuple or an iterator.
  const Dict& as_dict() const;

 private:
  friend class ValueAccess;

  Kind kind_ = Kind::kNone;
  uint8_t depth_ = 0;
  bool holds_mutable_ = false;  // Is or contains a namespace or a loop.
  bool markup_ = false;         // A string that was marked `safe`.
  int64_t bits_ = 0;            // A number, or a string's range in its TextObject.
  std::shared_ptr<Object> object_;
};

// The value under a string key, or null.
const Value* Find(const Dict& dict, std::string_view key);

}  // namespace cistern::jinja
