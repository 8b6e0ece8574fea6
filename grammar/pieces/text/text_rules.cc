#include "grammar/pieces/text/text_rules.h"

#include <algorithm>
#include <map>

namespace cistern::pieces {
namespace {

// A length limit needs a rule for each state at each position. These bound the positions.
constexpr int kPreferredNumRules = 3072;
constexpr int kFewestPositions = 128;
constexpr int kMostPositions = 512;

// What is left of a run's length after an escape is known to one part in this many.
constexpr int kNumLengthUnits = 32;

// A shorter run of a narrower class is cheaper with a rule for each position.
constexpr int64_t kSmallRunSize = 512;

// All that can follow a state is `counts` characters of one set.
struct Run {
  CharSet set;
  Counts counts;
};

CharSet JsonEscaped() { return CharSet{{0, 0x1F}} | CharSet::Of(U"\"\\"); }

// What may follow a backslash, for one of the characters in `set`.
Choices Escapes(const CharSet& set, RuleSet& rules) {
  const Symbol hex = rules.Character({{'0', '9'}, {'A', 'F'}, {'a', 'f'}});
  const auto one_of = [&](std::u32string_view each) { return rules.Character(CharSet::Of(each)); };
  if (set == CharSet::All()) {
    const Symbol u = Literal("u");
    const Symbol d = one_of(U"dD");
    // A surrogate is written only as half of a pair.
    return {{one_of(U"\"\\/bfnrt")},
            {u, one_of(U"0123456789abcefABCEF"), hex, hex, hex},
            {u, d, one_of(U"01234567"), hex, hex},
            {u, d, one_of(U"89abAB"), hex, hex, Literal("\\u"), d, one_of(U"cdefCDEF"), hex, hex}};
  }
  constexpr std::u32string_view kShort = U"\"\\\b\f\n\r\t";
  constexpr std::u32string_view kLetters = U"\"\\bfnrt";
  std::u32string letters;
  std::u32string last_digits[2];  // After u000, and after u001.
  for (char32_t character = 0; character <= '\\'; ++character) {
    if (!set.Contains(character)) continue;
    if (const size_t index = kShort.find(character); index != std::u32string_view::npos) {
      letters += kLetters[index];
    } else if (character < ' ') {
      last_digits[character / 16] += U"0123456789abcdef"[character % 16];
    }
  }
  return {{one_of(letters)},
          {Literal("u000"), one_of(last_digits[0])},
          {Literal("u001"), one_of(last_digits[1])}};
}

class TextWriter {
 public:
  TextWriter(const Texts& texts, Spelling spelling, RuleSet& rules, Effort& effort)
      : states_(texts.automaton.states()),
        length_(texts.length),
        spelling_(spelling),
        rules_(rules),
        effort_(effort),
        edges_(states_.size()),
        runs_(states_.size()) {
    for (int state = std::ssize(states_) - 1; state >= 0; --state) {
      std::map<int, std::vector<CharSet::Range>> ranges;
      for (const auto& [first, last, target] : states_[state].edges)
        ranges[target].push_back({first, last});
      for (auto& [target, each] : ranges) edges_[state].emplace(target, CharSet(std::move(each)));
      runs_[state] = FindRun(state);
    }
    const int num_states = std::ssize(states_);
    max_position_ =
        std::max(std::clamp(kPreferredNumRules / num_states, kFewestPositions, kMostPositions),
                 length_.min + num_states);
  }

  Symbol Write() {
    Symbol start = RuleAt(0, 0);
    while (!pending_.empty() && !effort_.exhausted()) {
      const auto [state, position] = pending_.back();
      pending_.pop_back();
      rules_.Define(RuleAt(state, position), ChoicesAt(state, position));
    }
    return start;
  }

 private:
  std::optional<Run> FindRun(int state) const {
    const bool accepting = states_[state].accepting;
    if (edges_[state].empty()) return Run{.counts = {0, 0}};
    if (edges_[state].size() > 1) return std::nullopt;
    const auto& [target, set] = *edges_[state].begin();
    if (target == state) return Run{set};
    const std::optional<Run>& rest = runs_[target];
    if (!rest || (rest->counts.max > 0 && rest->set != set)) return std::nullopt;
    if (accepting && rest->counts.min > 0) return std::nullopt;
    return Run{set,
               {accepting ? 0 : rest->counts.min + 1, rest->counts.max + rest->counts.bounded()}};
  }

  // `position` counts the characters so far, as far as that matters.
  Symbol RuleAt(int state, int position) {
    if (!length_.bounded()) position = std::min(position, length_.min);
    const auto [entry, is_new] = rule_at_.try_emplace({state, position});
    if (is_new) {
      entry->second = rules_.Declare();
      pending_.emplace_back(state, position);
    }
    return entry->second;
  }

  Choices ChoicesAt(int state, int position) {
    if (const std::optional<Run>& run = runs_[state]; run && !spelling_.end.empty()) {
      const Counts counts = run->counts & length_.After(position);
      const int64_t num_positions = counts.bounded() ? counts.max : counts.min;
      if (num_positions > 1 && num_positions * run->set.size() > kSmallRunSize) {
        if (spelling_.json_escapes) return {{JsonRun(run->set, counts), Literal(spelling_.end)}};
        return CountedRun(run->set, counts, /*with_escapes=*/position <= std::ssize(states_));
      }
    }
    Choices choices;
    if (states_[state].accepting && position >= length_.min)
      choices.push_back({Literal(spelling_.end)});
    if (length_.bounded() && position >= std::min(length_.max, max_position_)) {
      // A text that could end here may go on with the characters that keep it in this state.
      const auto loop = edges_[state].find(state);
      if (!choices.empty() && loop != edges_[state].end() && spelling_.json_escapes)
        return {{JsonRun(loop->second, length_.After(position)), Literal(spelling_.end)}};
      return choices;
    }
    for (const auto& [target, set] : edges_[state])
      AddSteps(set, RuleAt(target, position + 1), choices);
    return choices;
  }

  // One character of `set`, and then `next`.
  void AddSteps(const CharSet& set, const Symbol& next, Choices& choices) {
    const CharSet plain = spelling_.json_escapes ? set - JsonEscaped() : set;
    choices.push_back({rules_.Character(plain), next});
    if (plain != set) choices.push_back({Literal("\\"), rules_.Add(Escapes(set, rules_)), next});
  }

  Symbol JsonRun(const CharSet& set, Counts counts) {
    const CharSet plain = set - JsonEscaped();
    if (plain == set) return rules_.Characters(set, counts);
    Choices spellings = Escapes(set, rules_);
    for (Sequence& escape : spellings) escape.insert(escape.begin(), Literal("\\"));
    spellings.push_back({rules_.Character(plain)});
    return rules_.Counted(std::move(spellings), counts);
  }

  // A rule for each position would cost a pass over the vocabulary for each token of the reply.
  // XGrammar avoids that only for a repeated class that is followed by a byte outside it. So the
  // run is cut into segments at each byte that could begin its end, which is called an escape here.
  // A segment's length is rounded up to whole units.
  Choices CountedRun(const CharSet& set, Counts counts, bool with_escapes) {
    const char32_t end = spelling_.end[0];
    const CharSet plain = set - CharSet{{end, end}};
    const Sequence escape = {Literal(spelling_.end.substr(0, 1))};
    const auto segment = [&](Counts length, Sequence follow, const Symbol& next) {
      follow.insert(follow.begin(), rules_.Characters(plain, length));
      follow.push_back(next);
      return follow;
    };

    Choices whole = {segment(counts, {}, Literal(spelling_.end))};
    if (plain == set || !with_escapes) return whole;
    // The first segment has to meet the minimum, as later ones do not know its length.
    const Counts first = {.min = counts.After(1).min};
    if (!counts.bounded()) {
      const Symbol loop = rules_.Declare();
      Choices steps = {{Literal(spelling_.end)}};
      AddSteps(set, loop, steps);
      rules_.Define(loop, std::move(steps));
      whole.push_back(segment(first, escape, loop));
      return whole;
    }

    const int unit = (counts.max + kNumLengthUnits - 1) / kNumLengthUnits;
    std::vector<Symbol> with_units;  // The rest of the run, by the units that are left.
    const auto add_segments = [&](Counts allowed, Choices& choices) {
      const int left = std::ssize(with_units);
      for (int less = 0, used = 1; less < left; less = used, used = std::min(2 * used, left)) {
        const Counts length = allowed & Counts{less * unit, used * unit - 1};
        choices.push_back(segment(length, escape, with_units[left - used]));
      }
    };
    for (int left = 0; left < counts.max / unit; ++left) {
      Choices choices = {segment({0, left * unit}, {}, Literal(spelling_.end))};
      add_segments({}, choices);
      with_units.push_back(rules_.Add(std::move(choices)));
    }
    add_segments(first, whole);
    return whole;
  }

  const std::vector<Automaton::State>& states_;
  const Counts length_;
  const Spelling spelling_;
  RuleSet& rules_;
  Effort& effort_;
  std::vector<std::map<int, CharSet>> edges_;  // For each state, by target.
  std::vector<std::optional<Run>> runs_;
  int max_position_ = 0;
  std::map<std::pair<int, int>, Symbol> rule_at_;
  std::vector<std::pair<int, int>> pending_;
};

}  // namespace

Symbol TextRule(const Texts& texts, Spelling spelling, RuleSet& rules, Effort& effort) {
  if (texts.automaton.empty() || texts.length.empty()) return rules.Nothing();
  return TextWriter(texts, spelling, rules, effort).Write();
}

}  // namespace cistern::pieces
