// The filters, tests, methods and global functions that a template can call.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

// The arguments of one call.
class Call {
 public:
  // Matches the arguments to these parameters, and refuses any other. One not given is undefined.
  //   const auto [width, first] = call.Bind("width", "first");
  template <typename... Names>
  std::array<Value, sizeof...(Names)> Bind(const Names&... names) const {
    const std::array<std::string_view, sizeof...(Names)> parameters{names...};
    std::array<Value, sizeof...(Names)> values;
    BindTo(parameters, values);
    return values;
  }

  // Each returns the argument, or throws Error if it has another type. `fallback` is used for an
  // argument that is undefined or None.
  const Value& String(const Value& argument) const;
  int64_t Integer(const Value& argument) const;
  int64_t IntegerOr(const Value& argument, int64_t fallback) const;

  Budget& budget;
  std::string_view name;
  std::span<const Value> positional;
  const Dict& keywords;

 private:
  void BindTo(std::span<const std::string_view> parameters, std::span<Value> values) const;
};

inline bool IsGiven(const Value& argument) {
  return !argument.is(Kind::kUndefined) && !argument.is(Kind::kNone);
}

// A number without its fraction.
int64_t Truncate(const Value& number);

struct NamedBuiltin {
  std::string_view name;
  Builtin function = nullptr;
};

// Placeholders for a filter or test that does not exist. They throw Error when called. A template
// may name such a filter or test, as long as no render reaches it.
Value UnknownFilter(const Value& self, const Call& call);
Value UnknownTest(const Value& self, const Call& call);

// Each throws Error if there is none of that name.
const NamedBuiltin& FilterNamed(std::string_view name);
const NamedBuiltin& TestNamed(std::string_view name);

// Each is null if there is none of that name.
const NamedBuiltin* FindFilter(std::string_view name);
const NamedBuiltin* FindTest(std::string_view name);
const NamedBuiltin* FindMethod(Kind kind, std::string_view name);
const NamedBuiltin* FindFunction(std::string_view name);

Value MakeFunction(Budget& budget, const NamedBuiltin& builtin, const Value& self);

// The tables that the functions above search. Each is defined in the file of the same name. Jinja's
// tests, as in `x is defined`, are called predicates here to tell them from unit tests.
std::span<const NamedBuiltin> ScalarFilters();
std::span<const NamedBuiltin> SequenceFilters();
std::span<const NamedBuiltin> Predicates();
std::span<const NamedBuiltin> StringMethods();
std::span<const NamedBuiltin> ContainerMethods(Kind kind);
std::span<const NamedBuiltin> GlobalFunctions();

}  // namespace cistern::jinja
