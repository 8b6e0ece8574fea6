#include <cmath>

#include "scheduler/text/jinja/builtins/format.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/print.h"
#include "scheduler/text/jinja/text.h"

namespace cistern::jinja {
namespace {

int64_t Checked(__int128_t number) {
  if (number != static_cast<int64_t>(number)) Fail("an integer does not fit in 64 bits");
  return static_cast<int64_t>(number);
}

int64_t Power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  while (true) {
    if (exponent % 2 == 1) result = Checked(static_cast<__int128_t>(result) * base);
    exponent /= 2;
    if (exponent == 0) return result;
    base = Checked(static_cast<__int128_t>(base) * base);
  }
}

// Python's remainder has the divisor's sign, so its quotient rounds down.
template <typename Number>
Number WithSignOf(Number divisor, Number remainder) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

int64_t OnIntegers(Operator op, __int128_t left, __int128_t right) {
  switch (op) {
    case Operator::kAdd:
      return Checked(left + right);
    case Operator::kSubtract:
      return Checked(left - right);
    case Operator::kMultiply:
      return Checked(left * right);
    case Operator::kFloorDivide:
      return Checked((left - WithSignOf(right, left % right)) / right);
    case Operator::kModulo:
      return Checked(WithSignOf(right, left % right));
    default:
      return Power(Checked(left), Checked(right));
  }
}

double OnFloats(Operator op, double left, double right) {
  switch (op) {
    case Operator::kAdd:
      return left + right;
    case Operator::kSubtract:
      return left - right;
    case Operator::kMultiply:
      return left * right;
    case Operator::kDivide:
      return left / right;
    case Operator::kFloorDivide:
      return std::round((left - WithSignOf(right, std::fmod(left, right))) / right);
    case Operator::kModulo:
      return std::copysign(WithSignOf(right, std::fmod(left, right)), right);
    default:
      if (const double power = std::pow(left, right); std::isfinite(power)) return power;
      Fail("a power is not a finite real number");
  }
}

Value OnNumbers(Operator op, const Value& left, const Value& right) {
  const bool divides =
      op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  if (divides && right.as_float() == 0) Fail("division by zero");
  const bool is_whole = IsInteger(left) && IsInteger(right) && op != Operator::kDivide &&
                        (op != Operator::kPower || right.as_int() >= 0);
  if (is_whole) return OnIntegers(op, left.as_int(), right.as_int());
  return OnFloats(op, left.as_float(), right.as_float());
}

// Adding to a `safe` string escapes the other one, even where nothing else is escaped.
Value AddStrings(Budget& budget, const Value& left, const Value& right) {
  if (!ValueAccess::IsMarkup(left) && !ValueAccess::IsMarkup(right)) {
    return Concatenate(budget, left, right);
  }
  Value sum = Concatenate(budget, EscapeHtml(budget, left), EscapeHtml(budget, right));
  ValueAccess::SetMarkup(sum, true);
  return sum;
}

Value AddLists(Budget& budget, const Value& left, const Value& right) {
  ListBuilder sum(budget, left.kind());
  sum.Reserve(left.as_list().size() + right.as_list().size());
  for (const Value& item : left.as_list()) sum.Append(item);
  for (const Value& item : right.as_list()) sum.Append(item);
  return sum.Finish();
}

bool IsRepeatable(const Value& value) { return value.is(Kind::kString) || IsListOrTuple(value); }

Value Repeat(Budget& budget, const Value& value, int64_t count) {
  if (!IsTrue(value)) return value;
  if (value.is(Kind::kString)) {
    TextBuilder text(budget);
    for (int64_t i = 0; i < count; ++i) text.AppendText(value);
    return text.Finish();
  }
  ListBuilder list(budget, value.kind());
  for (int64_t i = 0; i < count; ++i) {
    budget.SpendOnItems(value.as_list().size());
    for (const Value& item : value.as_list()) list.Append(item);
  }
  return list.Finish();
}

}  // namespace

Value Calculate(Budget& budget, Operator op, const Value& left, const Value& right) {
  if (op == Operator::kJoin)
    return Concatenate(budget, ToText(budget, left), ToText(budget, right));
  if (IsNumber(left) && IsNumber(right)) return OnNumbers(op, left, right);
  if (op == Operator::kAdd && left.kind() == right.kind()) {
    if (left.is(Kind::kString)) return AddStrings(budget, left, right);
    if (IsListOrTuple(left)) return AddLists(budget, left, right);
  }
  if (op == Operator::kMultiply) {
    if (IsRepeatable(left) && IsInteger(right)) return Repeat(budget, left, right.as_int());
    if (IsInteger(left) && IsRepeatable(right)) return Repeat(budget, right, left.as_int());
  }
  if (op == Operator::kModulo && left.is(Kind::kString)) {
    if (right.is(Kind::kTuple)) return FormatWithPercent(budget, left, right.as_list());
    return FormatWithPercent(budget, left, {&right, 1});
  }
  if (left.is(Kind::kUndefined)) FailUndefined(left);
  if (right.is(Kind::kUndefined)) FailUndefined(right);
  static constexpr std::string_view kSymbols[] = {"+", "-", "*", "/", "//", "%", "**"};
  Fail("cannot calculate {} {} {}", TypeName(left), kSymbols[static_cast<int>(op)],
       TypeName(right));
}

Value Negate(const Value& value) {
  if (IsInteger(value)) return OnIntegers(Operator::kSubtract, 0, value.as_int());
  if (!value.is(Kind::kFloat)) Fail("cannot negate {}", TypeName(value));
  return -value.as_float();
}

}  // namespace cistern::jinja
