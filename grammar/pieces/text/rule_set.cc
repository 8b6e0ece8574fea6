#include "grammar/pieces/text/rule_set.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/utf8.h"

namespace cistern::pieces {
namespace {

// A symbol takes far more memory here, and time in XGrammar, than a step of anything else.
constexpr int kStepsPerSymbol = 30;

CharSet WithoutSurrogates(const CharSet& set) { return set - CharSet{{0xD800, 0xDFFF}}; }

// The same form is safe in a literal and in a class, whatever the character.
void AppendEscaped(char32_t character, std::string& out) {
  const auto code = static_cast<uint32_t>(character);
  if (code < 0x7F && code >= ' ' &&
      std::u32string_view(U"\"\\[]^-").find(character) == std::u32string_view::npos) {
    out += static_cast<char>(code);
  } else {
    out += code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  }
}

std::string ClassText(std::string_view opening, const CharSet& set) {
  std::string text(opening);
  for (const auto& [first, last] : set.ranges()) {
    AppendEscaped(first, text);
    if (last == first) continue;
    text += '-';
    AppendEscaped(last, text);
  }
  return text + ']';
}

std::string CountsText(Counts counts) {
  if (counts.bounded()) return fmt::format("{{{},{}}}", counts.min, counts.max);
  return counts.min == 0 ? "*" : fmt::format("{{{},}}", counts.min);
}

// `name` gives the name of a rule.
void AppendBody(const Choices& choices, const auto& name, std::string& out) {
  for (const Sequence& sequence : choices) {
    if (&sequence != choices.data()) out += " |";
    if (sequence.empty()) out += " \"\"";
    for (const Symbol& symbol : sequence) {
      out += ' ';
      if (symbol.rule != Symbol::kNoRule) out += name(symbol.rule);
      out += symbol.text;
    }
  }
}

}  // namespace

Symbol Literal(std::string_view text) {
  std::string quoted = "\"";
  while (!text.empty()) AppendEscaped(PopFirstCharacter(text), quoted);
  return {quoted + '"'};
}

Symbol RuleSet::Declare() {
  effort_.Spend(kStepsPerSymbol);
  rules_.emplace_back();
  return {.rule = static_cast<int>(rules_.size()) - 1};
}

void RuleSet::Define(const Symbol& rule, Choices choices) {
  for (const Sequence& sequence : choices) {
    for (const Symbol& symbol : sequence) effort_.Spend(kStepsPerSymbol + symbol.text.size());
  }
  if (!effort_.exhausted()) rules_[rule.rule] = std::move(choices);
}

Symbol RuleSet::Add(Choices choices) {
  std::string body;
  AppendBody(choices, [](int rule) { return 'r' + std::to_string(rule); }, body);
  effort_.Spend(body.size() / 4);
  if (const auto known = rule_of_body_.find(body); known != rule_of_body_.end()) {
    return {.rule = known->second};
  }
  Symbol rule = Declare();
  Define(rule, std::move(choices));
  rule_of_body_.emplace(std::move(body), rule.rule);
  return rule;
}

Symbol RuleSet::Character(const CharSet& set) {
  const CharSet written = WithoutSurrogates(set);
  return written.empty() ? Nothing() : Symbol{ClassText("[", written)};
}

Symbol RuleSet::Characters(const CharSet& set, Counts counts) {
  const CharSet written = WithoutSurrogates(set);
  if (counts.empty() || (written.empty() && counts.min > 0)) return Nothing();
  if (counts.max == 0 || written.empty()) return Literal("");
  // XGrammar counts the repetitions of a negated class, and would unroll those of any other.
  return {ClassText("[^", ~written) + CountsText(counts)};
}

Symbol RuleSet::Counted(Choices spellings, Counts counts) {
  if (counts.empty()) return Nothing();
  Symbol character = Add(std::move(spellings));
  counted_.insert(character.rule);
  character.text = CountsText(counts);
  return character;
}

Symbol RuleSet::OneOf(std::vector<std::string> texts) {
  std::ranges::sort(texts);
  return Trie(texts, 0, 0);
}

// The texts agree on their first `offset` bytes, which the rule leaves out.
Symbol RuleSet::Trie(std::span<const std::string> sorted, size_t offset, int depth) {
  constexpr size_t kMaxUnsplit = 16;
  constexpr int kMaxDepth = 64;
  const bool split = sorted.size() > kMaxUnsplit && depth < kMaxDepth;
  Choices choices;
  while (!sorted.empty()) {
    const std::string_view first = std::string_view(sorted[0]).substr(offset);
    size_t count = 1;
    size_t common = first.size();
    for (; split && count < sorted.size(); ++count) {
      const std::string_view text = std::string_view(sorted[count]).substr(offset);
      size_t same = std::ranges::mismatch(first.substr(0, common), text).in1 - first.begin();
      while (same > 0 && same < first.size() && IsContinuationByte(first[same])) --same;
      if (same == 0) break;
      common = same;
    }
    Sequence& choice = choices.emplace_back(1, Literal(first.substr(0, common)));
    if (count > 1) choice.push_back(Trie(sorted.first(count), offset + common, depth + 1));
    sorted = sorted.subspan(count);
  }
  return Add(std::move(choices));
}

Symbol RuleSet::Repeat(Sequence sequence, Counts counts) {
  if (counts.empty()) return Nothing();
  if (counts.max == 0) return Literal("");
  if (counts.min == 0 && !counts.bounded()) {
    Symbol loop = Declare();
    sequence.push_back(loop);
    Define(loop, {{}, std::move(sequence)});
    return loop;
  }
  // None at all is a choice of its own, which stays if the sequence proves to be a dead end.
  Symbol some = Add({std::move(sequence)});
  if (counts.max > 1) some.text = CountsText({std::max(counts.min, 1), counts.max});
  return counts.min == 0 ? Add({{}, {some}}) : Add({{some}});
}

std::vector<bool> RuleSet::FindRulesThatFinish() const {
  struct Pending {
    int rule;
    int num_unfinished = 0;  // Of the references in one of the rule's choices.
  };
  std::vector<Pending> choices;
  std::vector<std::vector<size_t>> choices_that_use(rules_.size());
  std::vector<int> found;
  for (int rule = 0; rule < std::ssize(rules_); ++rule) {
    for (const Sequence& sequence : rules_[rule]) {
      Pending choice{rule};
      for (const Symbol& symbol : sequence) {
        if (symbol.rule == Symbol::kNoRule) continue;
        choices_that_use[symbol.rule].push_back(choices.size());
        ++choice.num_unfinished;
      }
      if (choice.num_unfinished == 0) found.push_back(rule);
      choices.push_back(choice);
    }
  }

  std::vector<bool> finishes(rules_.size());
  while (!found.empty()) {
    const int rule = found.back();
    found.pop_back();
    if (finishes[rule]) continue;
    finishes[rule] = true;
    for (const size_t choice : choices_that_use[rule]) {
      if (--choices[choice].num_unfinished == 0) found.push_back(choices[choice].rule);
    }
  }
  return finishes;
}

std::vector<int> RuleSet::RemoveDeadEnds(const Symbol& root) {
  const std::vector<bool> finishes = FindRulesThatFinish();
  const auto is_dead = [&](const Symbol& symbol) {
    return symbol.rule != Symbol::kNoRule && !finishes[symbol.rule];
  };

  std::vector<int> trail;
  std::vector<bool> on_trail(rules_.size());
  for (int rule = root.rule; !finishes[rule] && !on_trail[rule];) {
    trail.push_back(rule);
    on_trail[rule] = true;
    if (!rules_[rule].empty()) rule = std::ranges::find_if(rules_[rule].back(), is_dead)->rule;
  }

  for (Choices& choices : rules_) {
    std::erase_if(choices,
                  [&](const Sequence& each) { return std::ranges::any_of(each, is_dead); });
  }
  return trail;
}

// A rule that only names another costs the matcher a level for nothing.
int RuleSet::SkipAliases(int rule) const {
  constexpr int kMaxSkipped = 8;
  for (int skipped = 0; skipped < kMaxSkipped; ++skipped) {
    const Choices& choices = rules_[rule];
    if (choices.size() != 1 || choices[0].size() != 1 || !choices[0][0].text.empty()) break;
    rule = choices[0][0].rule;
  }
  return rule;
}

std::string RuleSet::Print(const Symbol& root) const {
  std::vector<int> reached;
  absl::flat_hash_map<int, size_t> numbers;
  const auto name = [&](int rule) {
    const auto [entry, is_new] = numbers.emplace(SkipAliases(rule), reached.size());
    if (is_new) reached.push_back(entry->first);
    return fmt::format("{}{}", counted_.contains(entry->first) ? "counted" : "r", entry->second);
  };
  std::string text = fmt::format("root ::= {}\n", name(root.rule));
  for (size_t next = 0; next < reached.size();) {  // Naming a rule can add to the list.
    const int rule = reached[next++];
    text += name(rule) + " ::=";
    AppendBody(rules_[rule], name, text);
    text += '\n';
  }
  return text;
}

}  // namespace cistern::pieces
