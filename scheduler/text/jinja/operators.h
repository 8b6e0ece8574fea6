// Python's operators. Each throws Error where Python would raise. Calculate and Negate are in
// arithmetic.cc, and the rest is in comparison.cc.
#pragma once

#include <algorithm>
#include <cstdint>

#include "scheduler/text/jinja/objects.h"

namespace cistern::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kJoin,  // ~
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

bool IsTrue(const Value& value);
bool Equal(Budget& budget, const Value& left, const Value& right);

// `op` is kEqual or a later operator.
bool Compare(Budget& budget, Operator op, const Value& left, const Value& right);

// An unstable sort. Unlike std::sort, it stays in bounds when `less` is not a strict weak order, as
// with a NaN.
template <typename Items, typename Less>
void HeapSort(Items& items, const Less& less) {
  std::ranges::make_heap(items, less);
  std::ranges::sort_heap(items, less);
}

// `op` is an operator before kEqual. An integer that outgrows 64 bits is an error.
Value Calculate(Budget& budget, Operator op, const Value& left, const Value& right);

Value Negate(const Value& value);

// The value under a key of any kind, or null.
const Value* Lookup(Budget& budget, const Dict& dict, const Value& key);

// Adds or replaces an entry. Any new memory is added to `charge`.
void Store(Budget& budget, Charge& charge, Dict& dict, const Value& key, Value value);

// Sets a key of a dict that is still being made, or of a namespace.
void Insert(Budget& budget, Value& dict, const Value& key, Value value);

}  // namespace cistern::jinja
