#include "grammar/pieces/gbnf.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <map>

#include "grammar/pieces/text/rule_set.h"
#include "grammar/pieces/text/scanner.h"

namespace cistern::pieces {
namespace {

constexpr size_t kMaxNameBytes = 256;

bool IsNameCharacter(char each) { return absl::ascii_isalnum(each) || each == '-' || each == '_'; }

void SkipSpace(Scanner& in) {
  in.TakeWhile(absl::ascii_isspace);
  while (in.Take("#")) {
    in.TakeWhile([](char each) { return each != '\n' && each != '\r'; });
    in.TakeWhile(absl::ascii_isspace);
  }
}

// Takes "name ::=" and returns the name, or else takes nothing and returns none.
std::string_view TakeRuleHead(Scanner& in) {
  Scanner ahead = in;
  const std::string_view name = ahead.TakeWhile(IsNameCharacter);
  SkipSpace(ahead);
  if (name.empty() || !ahead.Take("::=")) return {};
  in = ahead;
  return name;
}

class GbnfParser {
 public:
  explicit GbnfParser(std::string_view text) : in_(text) {}

  absl::StatusOr<std::string> Translate() {
    for (SkipSpace(in_); !in_.done();) RETURN_IF_ERROR(ReadRule());
    for (const auto& [name, rule] : named_) {
      if (!rule.defined)
        return ErrorAt(rule.place, fmt::format("the rule `{}` is not defined", name));
    }
    const auto root = named_.find("root");
    if (root == named_.end()) return Invalid("the grammar has no rule named `root`");
    if (effort_.exhausted()) return Error("the grammar is too large");
    if (!rules_.RemoveDeadEnds(root->second.symbol).empty()) {
      return ErrorAt(root->second.place, "no text can finish the rule `root`");
    }
    return rules_.Print(root->second.symbol);
  }

 private:
  struct NamedRule {
    Symbol symbol;
    std::string_view place;  // The text before its definition, or else before its first use.
    bool defined = false;
  };

  static absl::Status ErrorAt(std::string_view before, std::string_view problem) {
    return Invalid("line {}: {}", 1 + std::ranges::count(before, '\n'), problem);
  }

  absl::Status Error(std::string_view problem) const { return ErrorAt(in_.consumed(), problem); }

  absl::StatusOr<NamedRule*> Named(std::string_view name) {
    if (name.size() > kMaxNameBytes) {
      return Error(fmt::format("a rule's name is longer than {} characters", kMaxNameBytes));
    }
    const auto [entry, is_new] = named_.try_emplace(name);
    if (is_new) entry->second = {rules_.Declare(), in_.consumed()};
    return &entry->second;
  }

  absl::Status ReadRule() {
    const std::string_view name = TakeRuleHead(in_);
    if (name.empty()) return Error("expected a rule, as in `root ::= \"yes\" | \"no\"`");
    ASSIGN_OR_RETURN(NamedRule* const rule, Named(name));
    if (rule->defined) return Error(fmt::format("the rule `{}` is defined twice", name));
    rule->defined = true;
    rule->place = in_.consumed();
    ASSIGN_OR_RETURN(Choices choices, ReadChoices(0));
    if (in_.Sees(")")) return Error("a ) closes no group");
    rules_.Define(rule->symbol, std::move(choices));
    return absl::OkStatus();
  }

  // Up to the end of the group, or the next rule.
  absl::StatusOr<Choices> ReadChoices(int depth) {
    constexpr int kStepsPerElement = 10;
    if (depth > Scanner::kMaxGroupDepth) {
      return Error(fmt::format("groups are nested more than {} deep", Scanner::kMaxGroupDepth));
    }
    Choices choices(1);
    for (SkipSpace(in_); !in_.done() && !in_.Sees(")"); SkipSpace(in_)) {
      if (Scanner ahead = in_; !TakeRuleHead(ahead).empty()) break;
      if (!effort_.Spend(kStepsPerElement)) return Error("the grammar is too large");
      Sequence& sequence = choices.back();
      if (in_.Take("|")) {
        choices.emplace_back();
      } else if (const std::optional<Counts> counts = in_.TakeQuantifier()) {
        if (sequence.empty()) return Error("a quantifier has nothing to repeat");
        if (counts->empty()) return Error("a repetition's bounds are out of order or too large");
        sequence.back() = rules_.Repeat({sequence.back()}, *counts);
      } else {
        ASSIGN_OR_RETURN(Symbol element, ReadElement(depth));
        sequence.push_back(std::move(element));
      }
    }
    return choices;
  }

  absl::StatusOr<Symbol> ReadElement(int depth) {
    if (in_.Take("\"")) return ReadLiteral();
    if (in_.Take("[")) return ReadClass();
    if (in_.Take(".")) return rules_.Character(CharSet::All());
    if (in_.Take("(")) {
      const std::string_view opening = in_.consumed();
      ASSIGN_OR_RETURN(Choices choices, ReadChoices(depth + 1));
      if (!in_.Take(")")) return ErrorAt(opening, "a group is not closed");
      return rules_.Add(std::move(choices));
    }
    if (in_.Sees("<") || in_.Sees("!<")) return Error("a token in angle brackets is not supported");
    const std::string_view name = in_.TakeWhile(IsNameCharacter);
    if (name.empty()) return Error("expected a literal, a class, a group or a rule's name");
    ASSIGN_OR_RETURN(const NamedRule* rule, Named(name));
    return rule->symbol;
  }

  absl::StatusOr<Symbol> ReadLiteral() {
    std::string text;
    while (!in_.Take("\"")) {
      ASSIGN_OR_RETURN(const char32_t character, ReadCharacter("a literal"));
      if (character >= 0xD800 && character <= 0xDFFF) return Error("a literal has a surrogate");
      AppendCharacter(character, text);
    }
    return Literal(text);
  }

  absl::StatusOr<Symbol> ReadClass() {
    const bool negated = in_.Take("^");
    std::vector<CharSet::Range> ranges;
    while (!in_.Take("]")) {
      ASSIGN_OR_RETURN(const char32_t first, ReadCharacter("a class"));
      char32_t last = first;
      if (!in_.Sees("-]") && in_.Take("-")) {
        ASSIGN_OR_RETURN(last, ReadCharacter("a class"));
      }
      if (first > last) return Error("a range is out of order");
      ranges.push_back({first, last});
    }
    const CharSet set(std::move(ranges));
    return rules_.Character(negated ? ~set : set);
  }

  absl::StatusOr<char32_t> ReadCharacter(std::string_view inside) {
    if (in_.done() || in_.Sees("\n")) return Error(fmt::format("{} is not closed", inside));
    if (in_.Take("\\")) {
      if (const std::optional<char32_t> escaped = in_.TakeCharacterEscape()) return *escaped;
      if (in_.done() || !absl::ascii_ispunct(in_.rest()[0])) {
        return Error(fmt::format("{} has an unknown escape", inside));
      }
    }
    return in_.TakeCharacter();
  }

  Scanner in_;
  Effort effort_;
  RuleSet rules_{effort_};
  std::map<std::string_view, NamedRule> named_;
};

}  // namespace

absl::StatusOr<std::string> TranslateGbnf(std::string_view text) {
  return GbnfParser(text).Translate();
}

}  // namespace cistern::pieces
