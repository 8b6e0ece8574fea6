#include "scheduler/text/jinja/access.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "common/utf8.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/text.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

int64_t LengthOf(LoopObject& loop) {
  loop.HasItemAt(std::numeric_limits<size_t>::max());
  return std::ssize(loop.items());
}

std::optional<Value> LoopAttribute(LoopObject& loop, std::string_view name) {
  const auto index = static_cast<int64_t>(loop.index);
  if (name == "index0") return index;
  if (name == "index") return index + 1;
  if (name == "first") return index == 0;
  if (name == "last") return !loop.HasItemAt(index + 1);
  if (name == "length") return LengthOf(loop);
  if (name == "revindex") return LengthOf(loop) - index;
  if (name == "revindex0") return LengthOf(loop) - index - 1;
  if (name == "previtem" && index > 0) return loop.items()[index - 1];
  if (name == "depth") return 1;
  if (name == "depth0") return 0;
  if (name == "nextitem" && loop.HasItemAt(index + 1)) return loop.items()[index + 1];
  return std::nullopt;
}

std::optional<Value> FindAttribute(Budget& budget, const Value& object, const Value& name) {
  if (const NamedBuiltin* method = FindMethod(object.kind(), name.as_string())) {
    return MakeFunction(budget, *method, object);
  }
  if (object.is(Kind::kLoop)) {
    return LoopAttribute(ValueAccess::Get<LoopObject>(object), name.as_string());
  }
  if (object.is(Kind::kNamespace)) {
    if (const Value* found = Lookup(budget, object.as_dict(), name)) return *found;
  }
  return std::nullopt;
}

// Calls OffsetOfCharacter, and charges the budget for the bytes that it scans.
size_t Seek(Budget& budget, std::string_view text, int64_t index) {
  const size_t offset = OffsetOfCharacter(text, index);
  budget.SpendOnBytes(index < 0 ? text.size() - offset : offset);
  return offset;
}

std::optional<Value> FindCharacter(Budget& budget, const Value& object, int64_t index) {
  const std::string_view text = object.as_string();
  const std::string_view rest = text.substr(Seek(budget, text, index));
  if (rest.empty() || (index < 0 && static_cast<int64_t>(CountCharacters(rest)) + index < 0)) {
    return std::nullopt;
  }
  return Substring(object, rest.substr(0, OffsetOfCharacter(rest, 1)));
}

std::optional<Value> FindItem(Budget& budget, const Value& object, const Value& key) {
  if (object.is(Kind::kDict)) {
    if (const Value* found = Lookup(budget, object.as_dict(), key)) return *found;
  } else if (IsInteger(key) && object.is(Kind::kString)) {
    return FindCharacter(budget, object, key.as_int());
  } else if (IsInteger(key) && IsListOrTuple(object)) {
    const List& items = object.as_list();
    const int64_t index = key.as_int() + (key.as_int() < 0 ? std::ssize(items) : 0);
    if (index >= 0 && index < std::ssize(items)) return items[index];
  }
  return std::nullopt;
}

Value SliceList(Budget& budget, const Value& list, const Value& start, const Value& stop,
                int64_t step) {
  const List& items = list.as_list();
  const int64_t size = std::ssize(items);
  step = std::clamp(step, -size - 1, size + 1);
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::kNone)) return fallback;
    return std::clamp(bound.as_int() + (bound.as_int() < 0 ? size : 0), lowest, highest);
  };
  const int64_t first = resolve(start, step > 0 ? lowest : highest);
  const int64_t distance = resolve(stop, step > 0 ? highest : lowest) - first;
  const int64_t count =
      CeilDiv(std::max<int64_t>(step > 0 ? distance : -distance, 0), std::abs(step));

  ListBuilder slice(budget, list.kind());
  slice.Reserve(count);
  for (int64_t i = 0; i < count; ++i) slice.Append(items[first + i * step]);
  return slice.Finish();
}

Value SliceString(Budget& budget, const Value& object, const Value& start, const Value& stop,
                  int64_t step) {
  if (step == 1) {
    const std::string_view text = object.as_string();
    const size_t begin = start.is(Kind::kNone) ? 0 : Seek(budget, text, start.as_int());
    const size_t end = stop.is(Kind::kNone) ? text.size() : Seek(budget, text, stop.as_int());
    return Substring(object, text.substr(begin, std::max(begin, end) - begin));
  }
  const Value characters = SliceList(budget, Iterate(budget, object), start, stop, step);
  TextBuilder text(budget);
  for (const Value& character : characters.as_list()) text.AppendText(character);
  return text.Finish();
}

}  // namespace

Value GetAttribute(Budget& budget, const Value& object, const Value& name) {
  if (object.is(Kind::kUndefined)) FailUndefined(object);
  if (std::optional<Value> found = FindAttribute(budget, object, name)) return *std::move(found);
  if (std::optional<Value> found = FindItem(budget, object, name)) return *std::move(found);
  return Undefined(name);
}

Value GetItem(Budget& budget, const Value& object, const Value& key) {
  if (object.is(Kind::kUndefined)) FailUndefined(object);
  if (std::optional<Value> found = FindItem(budget, object, key)) return *std::move(found);
  if (key.is(Kind::kString)) {
    if (std::optional<Value> found = FindAttribute(budget, object, key)) return *std::move(found);
  }
  return Undefined(key);
}

Value GetSlice(Budget& budget, const Value& object, const Value& start, const Value& stop,
               const Value& step) {
  for (const Value* bound : {&start, &stop, &step}) {
    if (!bound->is(Kind::kNone) && !IsInteger(*bound)) Fail("cannot slice by {}", TypeName(*bound));
  }
  const int64_t stride = step.is(Kind::kNone) ? 1 : step.as_int();
  if (stride == 0) Fail("a slice's step cannot be zero");
  if (object.is(Kind::kString)) return SliceString(budget, object, start, stop, stride);
  if (IsListOrTuple(object)) return SliceList(budget, object, start, stop, stride);
  if (object.is(Kind::kUndefined)) FailUndefined(object);
  Fail("cannot slice {}", TypeName(object));
}

Value Iterate(Budget& budget, const Value& value) {
  if (IsListOrTuple(value) || value.is(Kind::kIterator)) return value;
  ListBuilder items(budget);
  if (value.is(Kind::kDict)) {
    items.Reserve(value.as_dict().size());
    for (const auto& [key, item] : value.as_dict()) items.Append(key);
  } else if (value.is(Kind::kString)) {
    items.Reserve(Length(budget, value));
    for (std::string_view rest = value.as_string(); !rest.empty();) {
      const size_t size = OffsetOfCharacter(rest, 1);
      items.Append(Substring(value, rest.substr(0, size)));
      rest.remove_prefix(size);
    }
  } else if (!value.is(Kind::kUndefined)) {
    Fail("cannot iterate over {}", TypeName(value));
  }
  return items.Finish();
}

Value ItemsOf(Budget& budget, const Dict& dict, Kind kind) {
  ListBuilder items(budget, kind);
  items.Reserve(dict.size());
  for (const auto& [key, value] : dict) items.Append(MakePair(budget, key, value));
  return items.Finish();
}

int64_t Length(Budget& budget, const Value& value) {
  if (IsListOrTuple(value)) return std::ssize(value.as_list());
  if (value.is(Kind::kDict)) return std::ssize(value.as_dict());
  if (value.is(Kind::kLoop)) return LengthOf(ValueAccess::Get<LoopObject>(value));
  if (value.is(Kind::kUndefined)) return 0;
  if (!value.is(Kind::kString)) Fail("{} has no length", TypeName(value));
  budget.SpendOnBytes(value.as_string().size());
  return static_cast<int64_t>(CountCharacters(value.as_string()));
}

}  // namespace cistern::jinja
