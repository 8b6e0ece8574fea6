#include "scheduler/text/jinja/objects.h"

#include <algorithm>

namespace cistern::jinja {

bool LoopObject::HasItemAt(size_t position) {
  while (position >= items().size()) {
    if (!fetch || !fetch()) return false;
  }
  return true;
}

Value ValueAccess::Wrap(Kind kind, std::shared_ptr<Object> object) {
  Value value;
  value.kind_ = kind;
  value.depth_ = kind == Kind::kString ? 0 : 1;
  value.holds_mutable_ = kind == Kind::kNamespace || kind == Kind::kLoop;
  value.object_ = std::move(object);
  return value;
}

void ValueAccess::TrackItem(Value& container, const Value& item) {
  container.depth_ = std::clamp<int>(item.depth_ + 1, container.depth_, kMaxValueDepth + 1);
  container.holds_mutable_ = container.holds_mutable_ || item.holds_mutable_;
}

void TrackItemOrFail(Value& container, const Value& item) {
  ValueAccess::TrackItem(container, item);
  if (container.too_deep()) FailLimit("a value is nested more than {} deep", kMaxValueDepth);
}

Value Undefined(Value name) {
  if (!name.is(Kind::kString)) name = {};
  ValueAccess::SetMarkup(name, false);
  ValueAccess::SetKind(name, Kind::kUndefined);
  return name;
}

void FailUndefined(const Value& undefined) {
  const std::string_view name = undefined.as_string();
  if (name.empty()) Fail("a value is undefined");
  Fail("'{}' is undefined", Excerpt(name));
}

std::string_view TypeName(const Value& value) {
  // In the order of Kind.
  static constexpr std::string_view kNames[] = {
      "NoneType",  "bool",  "int",       "float",     "str",         "list",  "dict",
      "Undefined", "tuple", "generator", "Namespace", "LoopContext", "Macro", "function"};
  return kNames[static_cast<int>(value.kind())];
}

void ListBuilder::Reserve(size_t size) {
  auto& list = ValueAccess::Get<ListObject>(list_);
  budget_.SpendOnItems(size);
  list.charge.Reserve(budget_, list.items, size);
}

void ListBuilder::Append(Value item) {
  auto& list = ValueAccess::Get<ListObject>(list_);
  TrackItemOrFail(list_, item);
  list.charge.Push(budget_, list.items, std::move(item));
}

Value MakePair(Budget& budget, Value first, Value second) {
  ListBuilder pair(budget, Kind::kTuple);
  pair.Append(std::move(first));
  pair.Append(std::move(second));
  return pair.Finish();
}

}  // namespace cistern::jinja
