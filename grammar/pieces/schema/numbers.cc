#include "grammar/pieces/schema/numbers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <numeric>

#include "grammar/pieces/text/regex.h"

namespace cistern::pieces {
namespace {

constexpr int kIntegerDigits = 20;
constexpr int kFractionDigits = 17;

// A double holds this many decimal digits without rounding two numbers to one.
constexpr int kExactDigits = 15;

constexpr int kDivisorUnits = 16;
constexpr int kMaxDivisor = 100'000;

// A number in units of the last fraction digit.
using Fixed = __int128;

constexpr Fixed PowerOfTen(int exponent) {
  return exponent == 0 ? 1 : 10 * PowerOfTen(exponent - 1);
}

constexpr Fixed kOne = PowerOfTen(kFractionDigits);
constexpr Fixed kLargest = PowerOfTen(kIntegerDigits) * kOne - 1;

// The least decimal that is certain to be parsed as `value` or more.
Fixed DecimalAtLeast(double value) {
  char text[400];
  char* const end =
      std::to_chars(text, std::end(text), std::abs(value), std::chars_format::fixed).ptr;
  const int num_whole_digits = std::find(text, end, '.') - text;
  const std::string_view digits(text, std::remove(text, end, '.'));
  const size_t num_kept = num_whole_digits + kFractionDigits;
  Fixed magnitude = 0;
  for (size_t i = 0; i < num_kept; ++i)
    magnitude = 10 * magnitude + (i < digits.size() ? digits[i] - '0' : 0);
  return value < 0 ? -magnitude : magnitude + (digits.size() > num_kept);
}

// The least number that meets a lower bound.
Fixed LeastAbove(Bound bound) {
  const long double magnitude = std::abs(bound.value);
  if (magnitude >= 1e20L) return bound.value > 0 ? kLargest + 1 : -kLargest;
  const auto rounded = static_cast<double>(bound.value);
  if (magnitude < 0x1p53L)
    return DecimalAtLeast(bound.exclusive ? std::nextafter(rounded, HUGE_VAL) : rounded);
  // An integer that does not fit in 64 bits may have been rounded, by less than this.
  constexpr int kRoundingError = 1 << 14;
  const int margin = magnitude >= 0x1p63L ? kRoundingError : 0;
  return (static_cast<Fixed>(bound.value) + margin + bound.exclusive) * kOne;
}

// A magnitude's digits, without leading or trailing zeros. The whole part of 0.5 is "0".
struct Digits {
  std::string whole;
  std::string fraction;
};

Digits DigitsOf(Fixed magnitude) {
  std::string text;
  for (; magnitude > 0 || text.size() <= kFractionDigits; magnitude /= 10) {
    text.insert(text.begin(), static_cast<char>('0' + magnitude % 10));
  }
  Digits digits = {text.substr(0, text.size() - kFractionDigits),
                   text.substr(text.size() - kFractionDigits)};
  digits.fraction.erase(digits.fraction.find_last_not_of('0') + 1);
  return digits;
}

// Reads a number from the left, comparing it with both bounds and dividing it as it goes.
class NumberMachine : public Automaton::Machine {
 public:
  NumberMachine(Types types, const Interval& interval, int divisor_in_units)
      : only_fractions_(types == kFraction) {
    const Fixed least = std::max(LeastAbove(interval.lower), -kLargest);
    const Fixed greatest =
        std::min(-LeastAbove({-interval.upper.value, interval.upper.exclusive}), kLargest);
    SetRange(0, std::max<Fixed>(least, 0), greatest);
    SetRange(1, std::max<Fixed>(-greatest, 1), -least);

    if (only_fractions_) {
      max_fraction_digits_ = 6;
      max_digits_before_point_ = kExactDigits - max_fraction_digits_;
    }
    if (divisor_in_units > 0) {
      max_fraction_digits_ = 0;
      int64_t scaled = divisor_in_units;
      for (; scaled % kDivisorUnits != 0; scaled *= 10) ++max_fraction_digits_;
      modulus_ = scaled / kDivisorUnits;
      max_whole_digits_ = max_digits_before_point_ = kExactDigits - max_fraction_digits_;
    }
    allows_point_ = types != kInteger && max_fraction_digits_ > 0;
  }

  static Key Start() { return Pack({}); }

  bool Accepts(const Key& key) override {
    State state = Unpack(key);
    if (state.num_digits == 0 || (only_fractions_ && state.has_fraction == 0)) return false;
    if (state.after_point == 0) state = PastPoint(state);
    int64_t remainder = state.remainder;
    for (int i = state.num_digits; i < max_fraction_digits_; ++i)
      remainder = 10 * remainder % modulus_;
    const bool lower_has_more = state.num_digits < std::ssize(RangeOf(state)[0].fraction);
    return remainder == 0 && state.order[0] >= (lower_has_more ? 1 : 0) && state.order[1] <= 0;
  }

  void AddCuts(const Key& /*key*/, std::vector<char32_t>& cuts) override {
    for (char32_t character = '-'; character <= '9' + 1; ++character) cuts.push_back(character);
  }

  std::optional<Key> Step(const Key& key, char32_t character) override {
    State state = Unpack(key);
    if (character == '-' && key == Start()) {
      state.negative = 1;
      return Pack(state);
    }
    if (character == '.' && allows_point_ && state.after_point == 0 && state.num_digits > 0 &&
        state.num_digits <= max_digits_before_point_) {
      return Pack(PastPoint(state));
    }
    if (character < '0' || character > '9' || !ranges_[state.negative]) return std::nullopt;
    return AddDigit(state, static_cast<char>(character));
  }

 private:
  using Range = std::array<Digits, 2>;  // The least magnitude and the greatest.

  struct State {
    int negative = 0;
    int after_point = 0;
    int num_digits = 0;  // In the whole part, and then in the fraction.
    int leading_zero = 0;
    int has_fraction = 0;
    int order[2] = {};  // The sign of the first difference from each bound's digits.
    int remainder = 0;
  };
  using Packed = std::array<int, sizeof(State) / sizeof(int)>;

  static Key Pack(const State& state) {
    const auto packed = std::bit_cast<Packed>(state);
    return {packed.begin(), packed.end()};
  }

  static State Unpack(const Key& key) {
    Packed packed;
    std::ranges::copy(key, packed.begin());
    return std::bit_cast<State>(packed);
  }

  void SetRange(int negative, Fixed least, Fixed greatest) {
    if (least <= greatest) ranges_[negative] = {DigitsOf(least), DigitsOf(greatest)};
  }

  const Range& RangeOf(const State& state) const { return *ranges_[state.negative]; }

  // Whole parts of different lengths are ordered by their lengths.
  State PastPoint(State state) const {
    for (const int side : {0, 1}) {
      const int length = std::ssize(RangeOf(state)[side].whole);
      if (state.num_digits != length) state.order[side] = state.num_digits < length ? -1 : 1;
    }
    state.after_point = 1;
    state.num_digits = state.leading_zero = 0;
    return state;
  }

  std::optional<Key> AddDigit(State state, char digit) const {
    const bool in_fraction = state.after_point != 0;
    const int limit = in_fraction
                          ? max_fraction_digits_
                          : std::min<int>(max_whole_digits_, RangeOf(state)[1].whole.size());
    if (state.num_digits == limit || state.leading_zero != 0) return std::nullopt;
    for (const int side : {0, 1}) {
      const Digits& bound = RangeOf(state)[side];
      const std::string& digits = in_fraction ? bound.fraction : bound.whole;
      const bool beyond = state.num_digits >= std::ssize(digits);
      const char other = beyond ? '0' : digits[state.num_digits];
      if (state.order[side] == 0) state.order[side] = (digit > other) - (digit < other);
      if (beyond && !in_fraction) state.order[side] = 1;
    }
    state.leading_zero = !in_fraction && state.num_digits == 0 && digit == '0';
    state.has_fraction |= only_fractions_ && in_fraction && digit != '0';
    state.remainder = (int64_t{10} * state.remainder + (digit - '0')) % modulus_;
    ++state.num_digits;
    return Pack(state);
  }

  bool only_fractions_;
  bool allows_point_ = false;
  int max_whole_digits_ = kIntegerDigits;
  int max_digits_before_point_ = kExactDigits;
  int max_fraction_digits_ = kFractionDigits;
  int64_t modulus_ = 1;             // The divisor, in units of the last fraction digit.
  std::optional<Range> ranges_[2];  // For each sign, the magnitudes that are allowed.
};

// Alternatives of a regex, each after a bar, for numbers with this sign and an exponent. An
// exponent is allowed if no magnitude that it can give is out of bounds.
std::string Scientific(const std::string& sign, double least, double most) {
  const std::string start = "|" + sign + R"([1-9](\.[0-9]{1,14})?[eE])";
  std::string regex;
  if (least <= 0 && most >= 1) regex += start + "-(0?[1-9]|[1-9][0-9])";
  if (least < 1 && most == HUGE_VALL) regex += start + R"(\+?[0-9]{1,2})";
  return regex;
}

}  // namespace

bool IsExactDivisor(double divisor) {
  return divisor <= kMaxDivisor && divisor * kDivisorUnits == std::trunc(divisor * kDivisorUnits);
}

Automaton NumberTexts(Types types, const Interval& interval, std::span<const double> divisors,
                      Effort& effort) {
  if (types == kNumber && divisors.empty() && interval.lower.value == -HUGE_VALL &&
      interval.upper.value == HUGE_VALL) {
    return KnownRegex(R"(-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?)", effort);
  }
  int64_t units = divisors.empty() ? 0 : 1;
  for (const double divisor : divisors) {
    units = std::lcm(units, static_cast<int64_t>(divisor * kDivisorUnits));
    if (units > kMaxDivisor * kDivisorUnits) effort.Exhaust();
    if (effort.exhausted()) return {};
  }
  NumberMachine machine(types, interval, units);
  Automaton plain = Automaton::Explore(machine, NumberMachine::Start(), effort);
  if (types != kNumber || !divisors.empty()) return plain;

  const double lower = interval.lower.value;
  const double upper = interval.upper.value;
  const std::string scientific = Scientific("", lower, upper) + Scientific("-", -upper, -lower);
  if (scientific.empty()) return plain;
  const Automaton more = KnownRegex(scientific.substr(1), effort);
  return plain.Complement(effort).Without(more, effort).Complement(effort);
}

}  // namespace cistern::pieces
