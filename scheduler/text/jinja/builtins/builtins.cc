#include "scheduler/text/jinja/builtins/builtins.h"

#include <algorithm>
#include <cmath>

namespace cistern::jinja {
namespace {

const NamedBuiltin* FindIn(std::span<const NamedBuiltin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &NamedBuiltin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace

void Call::BindTo(std::span<const std::string_view> parameters, std::span<Value> values) const {
  if (positional.size() > parameters.size()) Fail("too many arguments for '{}'", name);
  std::ranges::fill(values, Undefined());
  std::ranges::copy(positional, values.begin());
  for (const auto& [keyword, value] : keywords) {
    const size_t index = std::ranges::find(parameters, keyword.as_string()) - parameters.begin();
    if (index < positional.size() || index == parameters.size()) {
      Fail("unexpected argument '{}' for '{}'", Excerpt(keyword.as_string()), name);
    }
    values[index] = value;
  }
}

const Value& Call::String(const Value& argument) const {
  if (!argument.is(Kind::kString)) Fail("'{}' needs a str, not {}", name, TypeName(argument));
  return argument;  // NOLINT(bugprone-return-const-ref-from-parameter): a checked pass-through.
}

int64_t Call::Integer(const Value& argument) const {
  if (!IsInteger(argument)) Fail("'{}' needs an int, not {}", name, TypeName(argument));
  return argument.as_int();
}

int64_t Call::IntegerOr(const Value& argument, int64_t fallback) const {
  return IsGiven(argument) ? Integer(argument) : fallback;
}

int64_t Truncate(const Value& number) {
  if (IsInteger(number)) return number.as_int();
  if (!(std::abs(number.as_float()) < 0x1p63)) Fail("an integer does not fit in 64 bits");
  return static_cast<int64_t>(number.as_float());
}

const NamedBuiltin* FindFilter(std::string_view name) {
  const NamedBuiltin* found = FindIn(ScalarFilters(), name);
  return found != nullptr ? found : FindIn(SequenceFilters(), name);
}

const NamedBuiltin* FindTest(std::string_view name) { return FindIn(Predicates(), name); }

Value UnknownFilter(const Value& self, const Call& call) {
  return FilterNamed(call.name).function(self, call);
}

Value UnknownTest(const Value& self, const Call& call) {
  return TestNamed(call.name).function(self, call);
}

const NamedBuiltin& FilterNamed(std::string_view name) {
  const NamedBuiltin* found = FindFilter(name);
  if (found == nullptr) Fail("unsupported filter '{}'", Excerpt(name));
  return *found;
}

const NamedBuiltin& TestNamed(std::string_view name) {
  const NamedBuiltin* found = FindTest(name);
  if (found == nullptr) Fail("unsupported test '{}'", Excerpt(name));
  return *found;
}

const NamedBuiltin* FindMethod(Kind kind, std::string_view name) {
  return FindIn(kind == Kind::kString ? StringMethods() : ContainerMethods(kind), name);
}

const NamedBuiltin* FindFunction(std::string_view name) { return FindIn(GlobalFunctions(), name); }

Value MakeFunction(Budget& budget, const NamedBuiltin& builtin, const Value& self) {
  Value value = NewObject<FunctionObject>(budget, Kind::kFunction);
  TrackItemOrFail(value, self);
  auto& function = ValueAccess::Get<FunctionObject>(value);
  function.name = builtin.name;
  function.function = builtin.function;
  function.self = self;
  return value;
}

}  // namespace cistern::jinja
