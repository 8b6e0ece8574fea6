// Jinja's tests: what follows `is`.
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/builtins/string_operations.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/print.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

using enum Value::Kind;

template <Kind... Kinds>
Value IsOneOf(const Value& self, const Call& call) {
  call.Bind();
  return (self.is(Kinds) || ...);
}

Value IsDefined(const Value& self, const Call& call) {
  call.Bind();
  return !self.is(kUndefined);
}

template <bool Wanted>
Value IsExactly(const Value& self, const Call& call) {
  call.Bind();
  return self.is(kBool) && self.as_bool() == Wanted;
}

template <Operator Op>
Value Compares(const Value& self, const Call& call) {
  const auto [other] = call.Bind("other");
  return Compare(call.budget, Op, self, other);
}

Value IsSameAs(const Value& self, const Call& call) {
  const auto [other] = call.Bind("other");
  return self.is(other.kind()) && ValueAccess::SameObject(self, other);
}

bool HasRemainder(Budget& budget, const Value& dividend, const Value& divisor, int remainder) {
  return Equal(budget, Calculate(budget, Operator::kModulo, dividend, divisor), remainder);
}

template <int Remainder>
Value HasParity(const Value& self, const Call& call) {
  call.Bind();
  return HasRemainder(call.budget, self, 2, Remainder);
}

Value IsDivisibleBy(const Value& self, const Call& call) {
  const auto [divisor] = call.Bind("num");
  return HasRemainder(call.budget, self, divisor, 0);
}

template <bool (*Test)(char32_t)>
Value IsInCase(const Value& self, const Call& call) {
  call.Bind();
  return AllCasedAre(call.budget, ToText(call.budget, self), Test);
}

// Jinja's undefined value has a length and can be called, so it passes more tests than one expects.
constexpr NamedBuiltin kTests[] = {
    {"defined", IsDefined},
    {"undefined", IsOneOf<kUndefined>},
    {"none", IsOneOf<kNone>},
    {"boolean", IsOneOf<kBool>},
    {"true", IsExactly<true>},
    {"false", IsExactly<false>},
    {"integer", IsOneOf<kInt>},
    {"float", IsOneOf<kFloat>},
    {"number", IsOneOf<kBool, kInt, kFloat>},
    {"string", IsOneOf<kString>},
    {"mapping", IsOneOf<kDict>},
    {"sequence", IsOneOf<kString, kList, kTuple, kDict, kUndefined>},
    {"iterable", IsOneOf<kString, kList, kTuple, kDict, kUndefined, kIterator, kLoop>},
    {"callable", IsOneOf<kMacro, kFunction, kLoop, kUndefined>},
    {"sameas", IsSameAs},
    {"even", HasParity<0>},
    {"odd", HasParity<1>},
    {"divisibleby", IsDivisibleBy},
    {"lower", IsInCase<IsLower>},
    {"upper", IsInCase<IsUpper>},
    {"in", Compares<Operator::kIn>},
    {"==", Compares<Operator::kEqual>},
    {"eq", Compares<Operator::kEqual>},
    {"equalto", Compares<Operator::kEqual>},
    {"!=", Compares<Operator::kNotEqual>},
    {"ne", Compares<Operator::kNotEqual>},
    {"<", Compares<Operator::kLess>},
    {"lt", Compares<Operator::kLess>},
    {"lessthan", Compares<Operator::kLess>},
    {"<=", Compares<Operator::kLessOrEqual>},
    {"le", Compares<Operator::kLessOrEqual>},
    {">", Compares<Operator::kGreater>},
    {"gt", Compares<Operator::kGreater>},
    {"greaterthan", Compares<Operator::kGreater>},
    {">=", Compares<Operator::kGreaterOrEqual>},
    {"ge", Compares<Operator::kGreaterOrEqual>},
};

}  // namespace

std::span<const NamedBuiltin> Predicates() { return kTests; }

}  // namespace cistern::jinja
