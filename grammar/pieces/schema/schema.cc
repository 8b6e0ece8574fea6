#include "grammar/pieces/schema/schema.h"

#include "grammar/pieces/text/regex.h"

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

// The wide reading is seldom needed and can be far larger, so every string will do in its place.
Pattern Pattern::Of(const RegexNode& regex, Effort& effort) {
  constexpr int kMaxStepsForWide = 200'000;
  Effort limited(kMaxStepsForWide);
  Automaton wide = RegexAutomaton(regex, Extent::kAnyPart, Reading::kWide, limited);
  effort.Spend(kMaxStepsForWide - limited.steps_left());
  return {RegexAutomaton(regex, Extent::kAnyPart, Reading::kNarrow, effort),
          limited.exhausted() ? Automaton::AnyTextOf(CharSet::All()) : std::move(wide)};
}

Verdict Pattern::Matches(std::string_view text) const {
  if (narrow.Accepts(text)) return Verdict::kYes;
  return wide.Accepts(text) ? Verdict::kMaybe : Verdict::kNo;
}

}  // namespace cistern::pieces
