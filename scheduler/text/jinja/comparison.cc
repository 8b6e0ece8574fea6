#include <algorithm>
#include <compare>

#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

std::partial_ordering Order(Budget& budget, const Value& left, const Value& right) {
  budget.Spend(1);
  if (IsInteger(left) && IsInteger(right)) return left.as_int() <=> right.as_int();
  if (IsNumber(left) && IsNumber(right)) return left.as_float() <=> right.as_float();
  if (left.is(Kind::kString) && right.is(Kind::kString)) {
    budget.SpendOnBytes(std::min(left.as_string().size(), right.as_string().size()));
    return left.as_string() <=> right.as_string();  // UTF-8 sorts as its code points do.
  }
  if (IsListOrTuple(left) && right.is(left.kind())) {
    const List& ours = left.as_list();
    const List& theirs = right.as_list();
    for (size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i) {
      if (!Equal(budget, ours[i], theirs[i])) return Order(budget, ours[i], theirs[i]);
    }
    return ours.size() <=> theirs.size();
  }
  if (left.is(Kind::kUndefined)) FailUndefined(left);
  if (right.is(Kind::kUndefined)) FailUndefined(right);
  Fail("cannot order {} and {}", TypeName(left), TypeName(right));
}

void RequireHashable(const Value& key) {
  if (key.is(Kind::kList) || key.is(Kind::kDict)) Fail("a {} cannot be a key", TypeName(key));
}

bool Contains(Budget& budget, const Value& container, const Value& item) {
  if (container.is(Kind::kString)) {
    if (!item.is(Kind::kString)) Fail("cannot look for {} in a str", TypeName(item));
    budget.SpendOnBytes(container.as_string().size());
    return FindText(container.as_string(), item.as_string()) != std::string_view::npos;
  }
  if (container.is(Kind::kDict)) {
    RequireHashable(item);
    return Lookup(budget, container.as_dict(), item) != nullptr;
  }
  const Value items = Iterate(budget, container);
  return std::ranges::any_of(items.as_list(),
                             [&](const Value& other) { return Equal(budget, item, other); });
}

bool EqualDicts(Budget& budget, const Dict& left, const Dict& right) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const auto& entry) {
           const Value* other = Lookup(budget, right, entry.first);
           return other != nullptr && Equal(budget, entry.second, *other);
         });
}

}  // namespace

bool IsTrue(const Value& value) {
  switch (value.kind()) {
    case Kind::kNone:
    case Kind::kUndefined:
      return false;
    case Kind::kBool:
    case Kind::kInt:
    case Kind::kFloat:
      return value.as_float() != 0;
    case Kind::kString:
      return !value.as_string().empty();
    case Kind::kList:
    case Kind::kTuple:
      return !value.as_list().empty();
    case Kind::kDict:
      return !value.as_dict().empty();
    default:
      return true;
  }
}

bool Equal(Budget& budget, const Value& left, const Value& right) {
  if (IsNumber(left) && IsNumber(right)) return std::is_eq(Order(budget, left, right));
  budget.Spend(1);
  if (left.kind() != right.kind()) return false;
  if (left.is(Kind::kUndefined) || ValueAccess::SameObject(left, right)) return true;
  if (left.is(Kind::kString)) {
    if (left.as_string().size() != right.as_string().size()) return false;
    budget.Spend(left.as_string().size() / 64);
    return left.as_string() == right.as_string();
  }
  if (IsListOrTuple(left)) {
    return std::ranges::equal(left.as_list(), right.as_list(),
                              [&](const Value& a, const Value& b) { return Equal(budget, a, b); });
  }
  return left.is(Kind::kDict) && EqualDicts(budget, left.as_dict(), right.as_dict());
}

bool Compare(Budget& budget, Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kEqual:
      return Equal(budget, left, right);
    case Operator::kNotEqual:
      return !Equal(budget, left, right);
    case Operator::kLess:
      return std::is_lt(Order(budget, left, right));
    case Operator::kLessOrEqual:
      return std::is_lteq(Order(budget, left, right));
    case Operator::kGreater:
      return std::is_gt(Order(budget, left, right));
    case Operator::kGreaterOrEqual:
      return std::is_gteq(Order(budget, left, right));
    default:
      return Contains(budget, right, left) == (op == Operator::kIn);
  }
}

const Value* Lookup(Budget& budget, const Dict& dict, const Value& key) {
  if (key.is(Kind::kString)) {
    budget.Spend(dict.size() * (1 + key.as_string().size() / 256) / 8);
    return Find(dict, key.as_string());
  }
  for (const auto& [other, value] : dict) {
    if (Equal(budget, key, other)) return &value;
  }
  return nullptr;
}

void Store(Budget& budget, Charge& charge, Dict& dict, const Value& key, Value value) {
  if (const Value* slot = Lookup(budget, dict, key)) {
    *const_cast<Value*>(slot) = std::move(value);
  } else {
    charge.Push(budget, dict, {key, std::move(value)});
  }
}

void Insert(Budget& budget, Value& dict, const Value& key, Value value) {
  RequireHashable(key);
  if (dict.is(Kind::kDict)) {
    TrackItemOrFail(dict, key);
    TrackItemOrFail(dict, value);
  } else if (ValueAccess::HoldsMutable(key) || ValueAccess::HoldsMutable(value)) {
    // Without this there could be a cycle, or a chain of any length.
    Fail("a namespace cannot hold a namespace or a loop");
  }
  auto& object = ValueAccess::Get<DictObject>(dict);
  Store(budget, object.charge, object.entries, key, std::move(value));
}

}  // namespace cistern::jinja
