#include "scheduler/text/jinja/builtins/string_operations.h"

#include <optional>

#include "common/utf8.h"
#include "scheduler/text/jinja/print.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// `previous` is unset at the start of the text.
Case CaseFor(Casing casing, std::optional<char32_t> previous) {
  switch (casing) {
    case Casing::kLower:
      return Case::kLower;
    case Casing::kUpper:
      return Case::kUpper;
    case Casing::kCapitalized:
      return previous ? Case::kLower : Case::kTitle;
    case Casing::kTitle:
      return previous && IsCased(*previous) ? Case::kLower : Case::kTitle;
    default:
      const bool starts_word = !previous || IsSpace(*previous) ||
                               std::u32string_view(U"-({[<").find(*previous) != kNotFound;
      return starts_word ? Case::kUpper : Case::kLower;
  }
}

bool EndsWord(std::optional<char32_t> previous, std::string_view rest) {
  return previous && IsCased(*previous) && (rest.empty() || !IsCased(PopFirstCharacter(rest)));
}

}  // namespace

Value Strip(Budget& budget, const Value& text, const Value& characters, Ends ends) {
  const auto is_stripped = [&](char32_t character) {
    if (!characters.is(Kind::kString)) {
      budget.Spend(1);
      return IsSpace(character);
    }
    budget.SpendOnBytes(characters.as_string().size());
    std::string bytes;
    AppendCharacter(character, bytes);
    return FindText(characters.as_string(), bytes) != kNotFound;
  };
  std::string_view kept = text.as_string();
  const auto strip_with = [&](char32_t (*pop)(std::string_view&)) {
    for (std::string_view rest = kept; !rest.empty() && is_stripped(pop(rest));) kept = rest;
  };
  if (ends != Ends::kRight) strip_with(PopFirstCharacter);
  if (ends != Ends::kLeft) strip_with(PopLastCharacter);
  return Substring(text, kept);
}

Value Recase(Budget& budget, const Value& text, Casing casing) {
  TextBuilder out(budget);
  std::optional<char32_t> previous;
  for (std::string_view rest = text.as_string(); !rest.empty();) {
    auto at = rest.begin();
    const char32_t character = PopFirstCharacter(rest);
    const Case wanted = CaseFor(casing, previous);
    const bool is_final_sigma =
        character == U'Σ' && wanted == Case::kLower && EndsWord(previous, rest);
    out.AppendInPlaceOf(text, {at, rest.begin()}, is_final_sigma ? "ς" : InCase(character, wanted));
    previous = character;
  }
  return out.Finish();
}

Value Replace(Budget& budget, const Value& text, const Value& from, const Value& to,
              int64_t count) {
  const std::string_view needle = from.as_string();
  std::string_view rest = text.as_string();
  budget.SpendOnBytes(rest.size());
  if (FindText(rest, needle) == kNotFound) return text;
  TextBuilder out(budget);
  for (int64_t done = 0; done != count; ++done) {
    size_t at = FindText(rest, needle);
    // The empty string is found before each character and at the end.
    if (needle.empty() && done > 0) at = rest.empty() ? kNotFound : OffsetOfCharacter(rest, 1);
    if (at == kNotFound) break;
    budget.Spend(1);
    out.AppendText(Substring(text, rest.substr(0, at)));
    out.AppendText(to);
    rest.remove_prefix(at + needle.size());
  }
  out.AppendText(Substring(text, rest));
  return out.Finish();
}

Value SplitLines(Budget& budget, const Value& text, bool keep_ends) {
  ListBuilder lines(budget);
  std::string_view rest = text.as_string();
  budget.SpendOnItems(rest.size());
  auto start = rest.begin();
  while (!rest.empty()) {
    auto at = rest.begin();
    const char32_t character = PopFirstCharacter(rest);
    if (!IsLineBreak(character)) continue;
    if (character == '\r' && rest.starts_with('\n')) rest.remove_prefix(1);
    lines.Append(Substring(text, {start, keep_ends ? rest.begin() : at}));
    start = rest.begin();
  }
  if (start != rest.begin()) lines.Append(Substring(text, {start, rest.begin()}));
  return lines.Finish();
}

Value Join(Budget& budget, const List& items, const Value& separator) {
  budget.SpendOnItems(items.size());
  TextBuilder out(budget);
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) AppendStr(out, separator);
    AppendStr(out, items[i]);
  }
  return out.Finish();
}

bool AllCasedAre(Budget& budget, const Value& text, bool (*test)(char32_t)) {
  budget.SpendOnItems(text.as_string().size());
  bool found = false;
  for (std::string_view rest = text.as_string(); !rest.empty();) {
    const char32_t character = PopFirstCharacter(rest);
    if (!IsCased(character)) continue;
    if (!test(character)) return false;
    found = true;
  }
  return found;
}

}  // namespace cistern::jinja
