#include <algorithm>

#include "common/utf8.h"
#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/builtins/format.h"
#include "scheduler/text/jinja/builtins/string_operations.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/text.h"
#include "scheduler/text/jinja/unicode.h"

namespace cistern::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// The offset of the first or the last `needle`. Charges the budget only for the bytes that it
// scans.
size_t Search(Budget& budget, std::string_view text, std::string_view needle, Ends from) {
  if (from == Ends::kLeft) {
    const size_t at = FindText(text, needle);
    budget.SpendOnBytes(at == kNotFound ? text.size() : at + needle.size());
    return at;
  }
  for (; text.size() >= needle.size(); text.remove_suffix(1)) {
    budget.Spend(needle.size() / 64 + (text.size() % 8 == 0 ? 1 : 0));
    if (text.ends_with(needle)) return text.size() - needle.size();
  }
  return kNotFound;
}

template <Ends End>
Value StripEnds(const Value& self, const Call& call) {
  const auto [characters] = call.Bind("chars");
  return Strip(call.budget, self, IsGiven(characters) ? call.String(characters) : characters, End);
}

template <Casing Wanted>
Value InCasing(const Value& self, const Call& call) {
  call.Bind();
  return Recase(call.budget, self, Wanted);
}

bool HasAffix(const Value& text, const Value& affix, Ends end, const Call& call) {
  const std::string_view wanted = call.String(affix).as_string();
  call.budget.SpendOnBytes(wanted.size());
  return end == Ends::kLeft ? text.as_string().starts_with(wanted)
                            : text.as_string().ends_with(wanted);
}

template <Ends End>
Value HasAnyAffix(const Value& self, const Call& call) {
  const auto [affixes] = call.Bind("affix");
  if (!affixes.is(Kind::kTuple)) return HasAffix(self, affixes, End, call);
  return std::ranges::any_of(affixes.as_list(),
                             [&](const Value& affix) { return HasAffix(self, affix, End, call); });
}

template <Ends End>
Value RemoveAffix(const Value& self, const Call& call) {
  const auto [affix] = call.Bind("affix");
  if (!HasAffix(self, affix, End, call)) return self;
  const std::string_view text = self.as_string();
  const size_t size = affix.as_string().size();
  return Substring(self, text.substr(End == Ends::kLeft ? size : 0, text.size() - size));
}

// Takes the characters up to the nearest space off one end of `rest`.
std::string_view TakeWord(std::string_view& rest, Ends from) {
  const std::string_view all = rest;
  const auto pop = from == Ends::kLeft ? PopFirstCharacter : PopLastCharacter;
  for (std::string_view next = rest; !next.empty() && !IsSpace(pop(next));) rest = next;
  return all.substr(from == Ends::kLeft ? 0 : rest.size(), all.size() - rest.size());
}

void SplitAtSpace(const Value& text, int64_t max_splits, Ends from, ListBuilder& parts) {
  std::string_view rest = text.as_string();
  for (int64_t splits = 0;; ++splits) {
    rest = from == Ends::kLeft ? WithoutLeadingSpace(rest) : WithoutTrailingSpace(rest);
    if (rest.empty()) return;
    parts.Append(
        Substring(text, splits == max_splits ? std::exchange(rest, {}) : TakeWord(rest, from)));
  }
}

template <Ends From>
Value Split(const Value& self, const Call& call) {
  const auto [separator, limit] = call.Bind("sep", "maxsplit");
  const int64_t max_splits = call.IntegerOr(limit, -1);
  ListBuilder parts(call.budget);
  std::string_view rest = self.as_string();
  if (IsGiven(separator)) {
    const std::string_view needle = call.String(separator).as_string();
    if (needle.empty()) Fail("'{}' needs a separator that is not empty", call.name);
    for (int64_t splits = 0; splits != max_splits; ++splits) {
      const size_t at = Search(call.budget, rest, needle, From);
      if (at == kNotFound) break;
      const std::string_view before = rest.substr(0, at);
      const std::string_view after = rest.substr(at + needle.size());
      parts.Append(Substring(self, From == Ends::kLeft ? before : after));
      rest = From == Ends::kLeft ? after : before;
    }
    parts.Append(Substring(self, rest));
  } else {
    call.budget.SpendOnItems(rest.size());
    SplitAtSpace(self, max_splits, From, parts);
  }
  if (From == Ends::kRight) std::ranges::reverse(parts.items());
  return parts.Finish();
}

template <Ends From>
Value Partition(const Value& self, const Call& call) {
  const auto [separator] = call.Bind("sep");
  const std::string_view text = self.as_string();
  std::string_view needle = call.String(separator).as_string();
  if (needle.empty()) Fail("'{}' needs a separator that is not empty", call.name);
  size_t at = Search(call.budget, text, needle, From);
  if (at == kNotFound) {
    at = From == Ends::kLeft ? text.size() : 0;
    needle = {};
  }
  ListBuilder parts(call.budget, Kind::kTuple);
  parts.Append(Substring(self, text.substr(0, at)));
  parts.Append(Substring(self, text.substr(at, needle.size())));
  parts.Append(Substring(self, text.substr(at + needle.size())));
  return parts.Finish();
}

template <Ends From>
Value FindPosition(const Value& self, const Call& call) {
  const auto [needle, start] = call.Bind("sub", "start");
  const std::string_view text = self.as_string();
  call.budget.SpendOnBytes(text.size());
  const size_t skipped = OffsetOfCharacter(text, call.IntegerOr(start, 0));
  const size_t at =
      Search(call.budget, text.substr(skipped), call.String(needle).as_string(), From);
  return at == kNotFound ? Value(-1) : Value(CountCharacters(text.substr(0, skipped + at)));
}

Value Index(const Value& self, const Call& call) {
  Value position = FindPosition<Ends::kLeft>(self, call);
  if (position.as_int() < 0) Fail("'index' did not find the substring");
  return position;
}

Value Count(const Value& self, const Call& call) {
  const auto [sub] = call.Bind("sub");
  const std::string_view needle = call.String(sub).as_string();
  if (needle.empty()) return Length(call.budget, self) + 1;
  std::string_view rest = self.as_string();
  for (int64_t count = 0;; ++count) {
    const size_t at = Search(call.budget, rest, needle, Ends::kLeft);
    if (at == kNotFound) return count;
    rest.remove_prefix(at + needle.size());
  }
}

Value ReplaceAll(const Value& self, const Call& call) {
  const auto [from, to, count] = call.Bind("old", "new", "count");
  return Replace(call.budget, self, call.String(from), call.String(to), call.IntegerOr(count, -1));
}

Value JoinStrings(const Value& self, const Call& call) {
  const auto [iterable] = call.Bind("iterable");
  const Value items = Iterate(call.budget, iterable);
  for (const Value& item : items.as_list()) call.String(item);
  return Join(call.budget, items.as_list(), self);
}

Value Lines(const Value& self, const Call& call) {
  const auto [keep_ends] = call.Bind("keepends");
  return SplitLines(call.budget, self, IsTrue(keep_ends));
}

template <bool (*Test)(char32_t)>
Value AllAre(const Value& self, const Call& call) {
  call.Bind();
  std::string_view rest = self.as_string();
  call.budget.SpendOnItems(rest.size());
  while (!rest.empty()) {
    if (!Test(PopFirstCharacter(rest))) return false;
  }
  return IsTrue(self);
}

template <bool (*Test)(char32_t)>
Value CasedAre(const Value& self, const Call& call) {
  call.Bind();
  return AllCasedAre(call.budget, self, Test);
}

bool IsLetterOrDigit(char32_t character) { return IsLetter(character) || IsDigit(character); }

constexpr NamedBuiltin kMethods[] = {
    {"capitalize", InCasing<Casing::kCapitalized>},
    {"count", Count},
    {"endswith", HasAnyAffix<Ends::kRight>},
    {"find", FindPosition<Ends::kLeft>},
    {"format", FormatWithBraces},
    {"index", Index},
    {"isalnum", AllAre<IsLetterOrDigit>},
    {"isalpha", AllAre<IsLetter>},
    {"isdigit", AllAre<IsDigit>},
    {"islower", CasedAre<IsLower>},
    {"isspace", AllAre<IsSpace>},
    {"isupper", CasedAre<IsUpper>},
    {"join", JoinStrings},
    {"lower", InCasing<Casing::kLower>},
    {"lstrip", StripEnds<Ends::kLeft>},
    {"partition", Partition<Ends::kLeft>},
    {"removeprefix", RemoveAffix<Ends::kLeft>},
    {"removesuffix", RemoveAffix<Ends::kRight>},
    {"replace", ReplaceAll},
    {"rfind", FindPosition<Ends::kRight>},
    {"rpartition", Partition<Ends::kRight>},
    {"rsplit", Split<Ends::kRight>},
    {"rstrip", StripEnds<Ends::kRight>},
    {"split", Split<Ends::kLeft>},
    {"splitlines", Lines},
    {"startswith", HasAnyAffix<Ends::kLeft>},
    {"strip", StripEnds<Ends::kBoth>},
    {"title", InCasing<Casing::kTitle>},
    {"upper", InCasing<Casing::kUpper>},
};

}  // namespace

std::span<const NamedBuiltin> StringMethods() { return kMethods; }

}  // namespace cistern::jinja
