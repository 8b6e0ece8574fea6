// The filters that iterate over their subject. Where Jinja's filter returns a generator, these
// return an iterator, which like a generator is always true and has no length.
#include <algorithm>
#include <charconv>
#include <numeric>
#include <optional>

#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/builtins/string_operations.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/text.h"

namespace cistern::jinja {
namespace {

// Follows a path such as "function.name" or "parts.0". Without one, gives the item itself.
Value FollowPath(Budget& budget, Value item, const Value& path) {
  if (!IsGiven(path)) return item;
  if (!path.is(Kind::kString)) return GetItem(budget, item, path);
  for (size_t start = 0;;) {  // GetItem may move the path's bytes: see LoopObject::HasItemAt.
    const std::string_view rest = path.as_string().substr(start);
    const std::string_view part = rest.substr(0, rest.find('.'));
    budget.SpendOnBytes(part.size());
    uint32_t index = 0;
    const auto [stop, error] = std::from_chars(part.data(), part.data() + part.size(), index);
    const bool is_index = error == std::errc() && stop == part.data() + part.size();
    item = GetItem(budget, item, is_index ? Value(index) : Substring(path, part));
    if (part.size() == rest.size()) return item;
    start += part.size() + 1;
  }
}

template <typename Function>
Value Transform(Budget& budget, const Value& iterable, Kind kind, const Function& function) {
  const Value items = Iterate(budget, iterable);
  ListBuilder results(budget, kind);
  results.Reserve(items.as_list().size());
  for (const Value& item : items.as_list()) results.Append(function(item));
  return results.Finish();
}

// The key of each item, for sorting and comparing.
Value KeysOf(Budget& budget, const Value& items, const Value& path, const Value& case_sensitive) {
  return Transform(budget, items, Kind::kList, [&](const Value& item) {
    Value key = FollowPath(budget, item, path);
    if (IsTrue(case_sensitive) || !key.is(Kind::kString)) return key;
    return Recase(budget, key, Casing::kLower);
  });
}

Value SortedBy(Budget& budget, const Value& items, const Value& keys, bool reverse) {
  const List& key_list = keys.as_list();
  Charge charge;
  charge.Add(budget, key_list.size() * sizeof(size_t));
  std::vector<size_t> order(key_list.size());
  std::iota(order.begin(), order.end(), 0);
  HeapSort(order, [&](size_t left, size_t right) {
    if (Equal(budget, key_list[left], key_list[right])) return left < right;
    return Compare(budget, reverse ? Operator::kGreater : Operator::kLess, key_list[left],
                   key_list[right]);
  });
  ListBuilder sorted(budget);
  sorted.Reserve(order.size());
  for (const size_t index : order) sorted.Append(items.as_list()[index]);
  return sorted.Finish();
}

Value Sort(const Value& self, const Call& call) {
  const auto [reverse, case_sensitive, path] = call.Bind("reverse", "case_sensitive", "attribute");
  const Value items = Iterate(call.budget, self);
  return SortedBy(call.budget, items, KeysOf(call.budget, items, path, case_sensitive),
                  IsTrue(reverse));
}

const Dict& DictOf(const Value& self, const Call& call) {
  if (!self.is(Kind::kDict)) Fail("'{}' needs a dict, not {}", call.name, TypeName(self));
  return self.as_dict();
}

Value DictSort(const Value& self, const Call& call) {
  const auto [case_sensitive, by, reverse] = call.Bind("case_sensitive", "by", "reverse");
  const std::string_view part = IsGiven(by) ? call.String(by).as_string() : "key";
  if (part != "key" && part != "value") Fail("'dictsort' sorts by 'key' or by 'value'");
  const Value items = ItemsOf(call.budget, DictOf(self, call), Kind::kList);
  const Value keys = KeysOf(call.budget, items, part == "key" ? 0 : 1, case_sensitive);
  return SortedBy(call.budget, items, keys, IsTrue(reverse));
}

Value Items(const Value& self, const Call& call) {
  call.Bind();
  if (self.is(Kind::kUndefined)) return ItemsOf(call.budget, {}, Kind::kIterator);
  return ItemsOf(call.budget, DictOf(self, call), Kind::kIterator);
}

Value Unique(const Value& self, const Call& call) {
  const auto [case_sensitive, path] = call.Bind("case_sensitive", "attribute");
  const Value items = Iterate(call.budget, self);
  const Value keys = KeysOf(call.budget, items, path, case_sensitive);
  Value seen = NewObject<DictObject>(call.budget, Kind::kDict);
  ListBuilder unique(call.budget, Kind::kIterator);
  for (size_t i = 0; i < keys.as_list().size(); ++i) {
    Insert(call.budget, seen, keys.as_list()[i], {});
    if (seen.as_dict().size() > unique.items().size()) unique.Append(items.as_list()[i]);
  }
  return unique.Finish();
}

template <Operator Beats>
Value MinOrMax(const Value& self, const Call& call) {
  const auto [case_sensitive, path] = call.Bind("case_sensitive", "attribute");
  const Value items = Iterate(call.budget, self);
  if (items.as_list().empty()) return Undefined();
  const Value keys = KeysOf(call.budget, items, path, case_sensitive);
  size_t best = 0;
  for (size_t i = 1; i < keys.as_list().size(); ++i) {
    if (Compare(call.budget, Beats, keys.as_list()[i], keys.as_list()[best])) best = i;
  }
  return items.as_list()[best];
}

Value Sum(const Value& self, const Call& call) {
  const auto [path, start] = call.Bind("attribute", "start");
  if (start.is(Kind::kString)) Fail("'sum' cannot add strings");
  const Value terms = KeysOf(call.budget, self, path, true);
  Value sum = IsGiven(start) ? start : Value(0);
  for (const Value& term : terms.as_list()) sum = Calculate(call.budget, Operator::kAdd, sum, term);
  return sum;
}

Value JoinItems(const Value& self, const Call& call) {
  const auto [separator, path] = call.Bind("d", "attribute");
  return Join(call.budget, KeysOf(call.budget, self, path, true).as_list(), separator);
}

Value Count(const Value& self, const Call& call) {
  call.Bind();
  return Length(call.budget, self);
}

Value AsList(const Value& self, const Call& call) {
  call.Bind();
  Value items = Iterate(call.budget, self);
  ValueAccess::SetKind(items, Kind::kList);
  return items;
}

template <int Index>
Value ItemAt(const Value& self, const Call& call) {
  return GetItem(call.budget, self.is(Kind::kString) ? self : AsList(self, call), Index);
}

Value Reverse(const Value& self, const Call& call) {
  if (self.is(Kind::kString)) return GetSlice(call.budget, self, {}, {}, -1);
  Value reversed = GetSlice(call.budget, AsList(self, call), {}, {}, -1);
  if (!self.is(Kind::kIterator)) ValueAccess::SetKind(reversed, Kind::kIterator);
  return reversed;
}

// Calls the filter or test that an argument names, as in `map('trim')`, with the arguments that
// follow that name.
class Delegate {
 public:
  Delegate(const Call& call, size_t position, const NamedBuiltin& (*find)(std::string_view))
      : builtin_(find(call.String(call.positional[position]).as_string())),
        call_{call.budget, builtin_.name, call.positional.subspan(position + 1), call.keywords} {
    constexpr size_t kMaxArguments = 3;  // Bounds the recursion of map('map', 'map', ...).
    if (call_.positional.size() > kMaxArguments) Fail("too many arguments for '{}'", call.name);
  }

  Value operator()(const Value& item) const {
    call_.budget.Spend(1);
    return builtin_.function(item, call_);
  }

 private:
  const NamedBuiltin& builtin_;
  Call call_;
};

Value Map(const Value& self, const Call& call) {
  Budget& budget = call.budget;
  const Value items = IsTrue(self) ? self : Undefined();
  if (call.positional.empty()) {
    const auto arguments = call.Bind("attribute", "default");
    const Value& path = arguments[0];
    const Value& fallback = arguments[1];
    if (!IsGiven(path)) Fail("'map' needs a filter or an attribute");
    return Transform(budget, items, Kind::kIterator, [&](const Value& item) {
      Value found = FollowPath(budget, item, path);
      return found.is(Kind::kUndefined) && IsGiven(fallback) ? fallback : found;
    });
  }
  return Transform(budget, items, Kind::kIterator, Delegate(call, 0, FilterNamed));
}

template <bool Kept, bool ByAttribute>
Value Select(const Value& self, const Call& call) {
  ListBuilder selected(call.budget, Kind::kIterator);
  if (!IsTrue(self)) return selected.Finish();
  if (ByAttribute && call.positional.empty()) Fail("'{}' needs an attribute", call.name);
  const size_t position = ByAttribute ? 1 : 0;
  std::optional<Delegate> test;
  if (call.positional.size() > position) test.emplace(call, position, TestNamed);
  const Value items = Iterate(call.budget, self);
  for (const Value& item : items.as_list()) {
    call.budget.Spend(1);
    Value verdict = ByAttribute ? FollowPath(call.budget, item, call.positional[0]) : item;
    if (test) verdict = (*test)(verdict);
    if (IsTrue(verdict) == Kept) selected.Append(item);
  }
  return selected.Finish();
}

constexpr NamedBuiltin kFilters[] = {
    {"count", Count},
    {"dictsort", DictSort},
    {"first", ItemAt<0>},
    {"items", Items},
    {"join", JoinItems},
    {"last", ItemAt<-1>},
    {"length", Count},
    {"list", AsList},
    {"map", Map},
    {"max", MinOrMax<Operator::kGreater>},
    {"min", MinOrMax<Operator::kLess>},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"reverse", Reverse},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"sort", Sort},
    {"sum", Sum},
    {"unique", Unique},
};

}  // namespace

std::span<const NamedBuiltin> SequenceFilters() { return kFilters; }

}  // namespace cistern::jinja
