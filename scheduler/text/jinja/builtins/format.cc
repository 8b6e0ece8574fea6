#include "scheduler/text/jinja/builtins/format.h"

#include <algorithm>
#include <charconv>

#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/print.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// Moves the text before the first of `stops` from `rest` to `out`. False if there is none.
bool CopyUntil(std::string_view stops, const Value& pattern, std::string_view& rest,
               TextBuilder& out) {
  const std::string_view plain = rest.substr(0, rest.find_first_of(stops));
  out.AppendText(Substring(pattern, plain));
  rest.remove_prefix(plain.size());
  return !rest.empty();
}

// Takes at most two digits, which bounds the text that one field can make.
int TakeSmallNumber(std::string_view& rest) {
  uint8_t number = 0;
  const char* first = rest.data();
  const char* end = std::from_chars(first, first + std::min<size_t>(rest.size(), 2), number).ptr;
  rest.remove_prefix(end - first);
  return number;
}

// `rest` starts after the percent sign.
void AppendConversion(std::string_view& rest, const Value& argument, TextBuilder& out) {
  const std::string_view field = rest;
  const bool zeros = rest.starts_with('0');
  const int width = TakeSmallNumber(rest);
  const bool has_precision = rest.starts_with('.');
  if (has_precision) rest.remove_prefix(1);
  const int precision = has_precision ? TakeSmallNumber(rest) : 6;
  const bool is_bare = rest.size() == field.size();
  const std::string_view type = rest.substr(0, OffsetOfCharacter(rest, 1));
  rest.remove_prefix(type.size());

  if (type == "s" && is_bare) {
    AppendStr(out, argument);
  } else if (type == "r" && is_bare) {
    AppendRepr(out, argument);
  } else if (type == "d" && !has_precision && IsNumber(argument)) {
    const int64_t number = Truncate(argument);
    out.AppendAuthored(zeros ? fmt::format("{:0{}}", number, width)
                             : fmt::format("{:{}}", number, width));
  } else if (type == "f" && IsNumber(argument)) {
    const double number = argument.as_float();
    out.AppendForeign(zeros ? fmt::format("{:0{}.{}f}", number, width, precision)
                            : fmt::format("{:{}.{}f}", number, width, precision));
  } else {
    Fail("unsupported format '%{}' for {}", field.substr(0, field.size() - rest.size()),
         TypeName(argument));
  }
}

const Value& ArgumentFor(const Value& field, size_t& next_index, const Call& call) {
  const std::string_view name = field.as_string();
  size_t index = name.empty() ? next_index++ : kNotFound;
  const char* stop = std::from_chars(name.data(), name.data() + name.size(), index).ptr;
  if (stop == name.data() + name.size() && index < call.positional.size()) {
    return call.positional[index];
  }
  if (const Value* found = Lookup(call.budget, call.keywords, field)) return *found;
  Fail("unsupported or unfilled format field '{{{}}}'", Excerpt(name));
}

}  // namespace

Value FormatWithPercent(Budget& budget, const Value& pattern, std::span<const Value> arguments) {
  TextBuilder out(budget);
  for (std::string_view rest = pattern.as_string(); CopyUntil("%", pattern, rest, out);) {
    budget.Spend(1);
    rest.remove_prefix(1);
    if (rest.starts_with('%')) {
      out.AppendText(Substring(pattern, rest.substr(0, 1)));
      rest.remove_prefix(1);
      continue;
    }
    if (arguments.empty()) Fail("too few arguments for a format");
    AppendConversion(rest, arguments.front(), out);
    arguments = arguments.subspan(1);
  }
  if (!arguments.empty()) Fail("too many arguments for a format");
  return out.Finish();
}

Value FormatWithBraces(const Value& pattern, const Call& call) {
  TextBuilder out(call.budget);
  size_t next_index = 0;
  call.budget.SpendOnItems(pattern.as_string().size());
  for (std::string_view rest = pattern.as_string(); CopyUntil("{}", pattern, rest, out);) {
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out.AppendText(Substring(pattern, rest.substr(0, 1)));
      rest.remove_prefix(2);
      continue;
    }
    const size_t end = rest.find('}');
    if (end == 0 || end == kNotFound) Fail("a format has an unmatched brace");
    AppendStr(out, ArgumentFor(Substring(pattern, rest.substr(1, end - 1)), next_index, call));
    rest.remove_prefix(end + 1);
  }
  return out.Finish();
}

}  // namespace cistern::jinja
