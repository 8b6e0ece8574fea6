// The filters that take their subject as a whole: as a text, a number or any value.
#include <charconv>
#include <cmath>
#include <optional>

#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/builtins/format.h"
#include "scheduler/text/jinja/builtins/string_operations.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/print.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

Value Default(const Value& self, const Call& call) {
  const auto [fallback, if_false] = call.Bind("default_value", "boolean");
  if (IsTrue(if_false) ? IsTrue(self) : !self.is(Kind::kUndefined)) return self;
  const bool has_fallback = !call.positional.empty() || !fallback.is(Kind::kUndefined);
  return has_fallback ? fallback : MakeText(call.budget, "");
}

Value AsString(const Value& self, const Call& call) {
  call.Bind();
  return ToText(call.budget, self);
}

Value Safe(const Value& self, const Call& call) {
  Value text = AsString(self, call);
  ValueAccess::SetMarkup(text, true);
  return text;
}

Value Escape(const Value& self, const Call& call) {
  call.Bind();
  return EscapeHtml(call.budget, self);
}

template <Casing Wanted>
Value InCasing(const Value& self, const Call& call) {
  return Recase(call.budget, AsString(self, call), Wanted);
}

Value Trim(const Value& self, const Call& call) {
  const auto [characters] = call.Bind("chars");
  return Strip(call.budget, ToText(call.budget, self),
               IsGiven(characters) ? call.String(characters) : characters, Ends::kBoth);
}

Value ReplaceAll(const Value& self, const Call& call) {
  const auto [from, to, count] = call.Bind("old", "new", "count");
  Budget& budget = call.budget;
  return Replace(budget, ToText(budget, self), ToText(budget, from), ToText(budget, to),
                 call.IntegerOr(count, -1));
}

Value Format(const Value& self, const Call& call) {
  if (!call.keywords.empty()) Fail("unsupported: keyword arguments for the filter 'format'");
  return FormatWithPercent(call.budget, ToText(call.budget, self), call.positional);
}

// An indent is given as a string or as a number of spaces.
Value IndentFrom(const Value& width, const Call& call) {
  if (width.is(Kind::kString)) return width;
  return Calculate(call.budget, Operator::kMultiply, MakeText(call.budget, " "),
                   call.IntegerOr(width, 4));
}

Value Indent(const Value& self, const Call& call) {
  const auto [width, first, blank] = call.Bind("width", "first", "blank");
  Budget& budget = call.budget;
  const Value indent = IndentFrom(width, call);
  const Value ended = Concatenate(budget, call.String(self), MakeText(budget, "\n"));
  const Value lines = SplitLines(budget, ended, /*keep_ends=*/false);
  TextBuilder out(budget);
  for (size_t i = 0; i < lines.as_list().size(); ++i) {
    const Value& line = lines.as_list()[i];
    if (i > 0) out.AppendForeign("\n");
    if (i == 0 ? IsTrue(first) : IsTrue(blank) || IsTrue(line)) out.AppendText(indent);
    out.AppendText(line);
  }
  return out.Finish();
}

// Takes the arguments of transformers' filter, which are not those of Jinja's.
Value Json(const Value& self, const Call& call) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      call.Bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = IsTrue(ensure_ascii), .sort_keys = IsTrue(sort_keys)};
  if (IsGiven(indent)) style.indent = IndentFrom(indent, call);
  if (IsGiven(separators)) {
    const Value pair = Iterate(call.budget, separators);
    if (pair.as_list().size() != 2) Fail("'tojson' needs two separators");
    style.item_separator = call.String(pair.as_list()[0]);
    style.key_separator = call.String(pair.as_list()[1]);
  } else {
    style.item_separator = MakeText(call.budget, style.indent ? "," : ", ");
    style.key_separator = MakeText(call.budget, ": ");
  }
  return ToJson(call.budget, self, style);
}

template <typename Number, typename... Base>
std::optional<Number> ParseNumber(Budget& budget, const Value& value, Base... base) {
  if (!value.is(Kind::kString)) return std::nullopt;
  budget.SpendOnItems(value.as_string().size());
  std::string_view text = WithoutLeadingSpace(WithoutTrailingSpace(value.as_string()));
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number{};
  const char* begin = text.data();
  const char* end = begin + text.size();
  const auto [stop, error] = std::from_chars(begin, end, number, base...);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

std::optional<double> ToFloat(Budget& budget, const Value& value) {
  if (value.is(Kind::kUndefined)) FailUndefined(value);
  return IsNumber(value) ? value.as_float() : ParseNumber<double>(budget, value);
}

Value Float(const Value& self, const Call& call) {
  const auto [fallback] = call.Bind("default");
  if (const std::optional<double> number = ToFloat(call.budget, self)) return *number;
  return fallback.is(Kind::kUndefined) ? Value(0.0) : fallback;
}

Value Int(const Value& self, const Call& call) {
  const auto [fallback, given_base] = call.Bind("default", "base");
  const int64_t base = call.IntegerOr(given_base, 10);
  if (base < 2 || base > 36) Fail("'int' needs a base from 2 to 36");
  if (IsInteger(self)) return self.as_int();
  if (const auto whole = ParseNumber<int64_t>(call.budget, self, static_cast<int>(base))) {
    return *whole;
  }
  const std::optional<double> number = ToFloat(call.budget, self);
  if (number && std::isfinite(*number)) return Truncate(*number);
  return fallback.is(Kind::kUndefined) ? Value(0) : fallback;
}

Value Abs(const Value& self, const Call& call) {
  call.Bind();
  if (self.is(Kind::kFloat)) return std::abs(self.as_float());
  return call.Integer(self) < 0 ? Negate(self) : Value(self.as_int());
}

Value Round(const Value& self, const Call& call) {
  const auto [precision, method] = call.Bind("precision", "method");
  const int64_t digits = call.IntegerOr(precision, 0);
  if (!IsNumber(self)) Fail("'round' needs a number, not {}", TypeName(self));
  if (digits < 0 || digits > 20) Fail("unsupported: rounding to {} digits", digits);
  const std::string_view how = IsGiven(method) ? call.String(method).as_string() : "common";
  const double scale = std::pow(10, digits);
  // Adding zero turns -0.0 into 0.0. Python does the same, because it rounds to an integer first.
  if (how == "ceil") return std::ceil(self.as_float() * scale) / scale + 0.0;
  if (how == "floor") return std::floor(self.as_float() * scale) / scale + 0.0;
  if (how != "common") Fail("'round' has no method '{}'", Excerpt(how));
  if (IsInteger(self)) return self.as_int();
  // Scaling would round twice. The decimal text is exact.
  const Value text = MakeText(call.budget, fmt::format("{:.{}f}", self.as_float(), digits));
  return ParseNumber<double>(call.budget, text).value_or(self.as_float());
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", Abs},
    {"capitalize", InCasing<Casing::kCapitalized>},
    {"d", Default},
    {"default", Default},
    {"e", Escape},
    {"escape", Escape},
    {"float", Float},
    {"format", Format},
    {"indent", Indent},
    {"int", Int},
    {"lower", InCasing<Casing::kLower>},
    {"replace", ReplaceAll},
    {"round", Round},
    {"safe", Safe},
    {"string", AsString},
    {"title", InCasing<Casing::kTitleFilter>},
    {"tojson", Json},
    {"trim", Trim},
    {"upper", InCasing<Casing::kUpper>},
};

}  // namespace

std::span<const NamedBuiltin> ScalarFilters() { return kFilters; }

}  // namespace cistern::jinja
