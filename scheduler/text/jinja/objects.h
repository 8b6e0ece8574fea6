// The heap objects that values point to, and the functions that create them within a budget.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/text/jinja/budget.h"
#include "scheduler/text/jinja/value.h"

namespace cistern::jinja {

using Kind = Value::Kind;

class Call;
struct Macro;

// A filter, a test, a method or a global function. A global function ignores `self`.
using Builtin = Value (*)(const Value& self, const Call& call);

struct Object {
  Charge charge;  // Empty for an object that was created outside a render.
};

struct Span {
  uint32_t begin = 0;
  uint32_t end = 0;
};

// The buffer behind strings. A string value is a range of one, so slicing copies nothing. Bytes are
// only ever appended.
struct TextObject : Object {
  std::string bytes;
  std::vector<Span> authored;  // The ranges that the template wrote, sorted. See text.h.
};

struct ListObject : Object {
  List items;
};

// A dict or a namespace. A namespace is the only value that a template can modify.
struct DictObject : Object {
  Dict entries;
};

struct LoopObject : Object {
  // Whether the loop has an item at `position`. A loop's condition is tested lazily, so this call
  // can run any part of the template. That includes Concatenate, which invalidates string views.
  bool HasItemAt(size_t position);
  const List& items() const { return fetch ? passed : source.as_list(); }

  Value source;
  std::function<bool()> fetch;  // With a condition: adds one more item to `passed`, if any.
  List passed;
  size_t index = 0;
};

struct MacroObject : Object {
  const Macro* macro = nullptr;
  int64_t scope_id = 0;  // The scope that defined it. Owning the scope would make a cycle.
};

struct FunctionObject : Object {
  std::string_view name;
  Builtin function = nullptr;
  Value self;
};

// Gives the code in this folder access to a Value's private members.
class ValueAccess {
 public:
  template <typename Type>
  static Type& Get(const Value& value) {
    return static_cast<Type&>(*value.object_);
  }
  static Value Wrap(Kind kind, std::shared_ptr<Object> object);
  static bool SameObject(const Value& left, const Value& right) {
    return left.object_ == right.object_ && left.bits_ == right.bits_;
  }
  static void SetKind(Value& value, Kind kind) { value.kind_ = kind; }

  // Updates the container's depth, and whether it holds a mutable value, for a new item.
  static void TrackItem(Value& container, const Value& item);
  static bool HoldsMutable(const Value& value) { return value.holds_mutable_; }

  static Span SpanOf(const Value& text) {
    return {static_cast<uint32_t>(text.bits_ >> 32), static_cast<uint32_t>(text.bits_)};
  }
  static void SetSpan(Value& text, size_t begin, size_t end) {
    text.bits_ = static_cast<int64_t>(begin << 32 | end);
  }
  static bool IsMarkup(const Value& text) { return text.markup_; }
  static void SetMarkup(Value& text, bool markup) { text.markup_ = markup; }
};

template <typename Type>
Value NewObject(Budget& budget, Kind kind) {
  // For the reference counts, and the allocator's headers on the object and on its buffers.
  constexpr size_t kOverheadBytes = 80;
  auto object = std::make_shared<Type>();
  object->charge.Add(budget, sizeof(Type) + kOverheadBytes);
  budget.Spend(2);
  return ValueAccess::Wrap(kind, std::move(object));
}

// Calls ValueAccess::TrackItem, and throws Error if the container is then nested too deep.
void TrackItemOrFail(Value& container, const Value& item);

// `name`, if it is a string, is what an error will call the value.
Value Undefined(Value name = {});
[[noreturn]] void FailUndefined(const Value& undefined);

// Python's name for the value's type.
std::string_view TypeName(const Value& value);

inline bool IsInteger(const Value& value) { return value.is(Kind::kInt) || value.is(Kind::kBool); }
inline bool IsNumber(const Value& value) { return IsInteger(value) || value.is(Kind::kFloat); }
inline bool IsListOrTuple(const Value& value) {
  return value.is(Kind::kList) || value.is(Kind::kTuple);
}

// Makes a list, a tuple or an iterator.
class ListBuilder {
 public:
  explicit ListBuilder(Budget& budget, Kind kind = Kind::kList)
      : budget_(budget), list_(NewObject<ListObject>(budget, kind)) {}

  void Reserve(size_t size);  // Call it before any Append.
  void Append(Value item);
  List& items() { return ValueAccess::Get<ListObject>(list_).items; }  // To read or to reorder.
  Value Finish() { return std::move(list_); }

 private:
  Budget& budget_;
  Value list_;
};

Value MakePair(Budget& budget, Value first, Value second);

}  // namespace cistern::jinja
