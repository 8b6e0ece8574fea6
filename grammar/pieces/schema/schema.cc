#include "grammar/pieces/schema/schema.h"

namespace cistern::pieces {

Interval Interval::operator&(const Interval& other) const {
  const auto tighter = [](Bound a, Bound b, bool a_is_inside) {
    if (a.value == b.value) return Bound{a.value, a.exclusive || b.exclusive};
    return a_is_inside ? a : b;
  };
  return {tighter(lower, other.lower, lower.value > other.lower.value),
          tighter(upper, other.upper, upper.value < other.upper.value)};
}

bool Interval::empty() const {
  if (lower.value == upper.value) return lower.exclusive || upper.exclusive;
  return lower.value > upper.value;
}

Verdict Pattern::Matches(std::string_view text) const {
  if (narrow.Accepts(text)) return Verdict::kYes;
  return wide.Accepts(text) ? Verdict::kMaybe : Verdict::kNo;
}

}  // namespace cistern::pieces
