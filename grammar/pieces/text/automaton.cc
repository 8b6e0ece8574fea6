#include "grammar/pieces/text/automaton.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/utf8.h"

namespace cistern::pieces {
namespace {

using Key = Automaton::Machine::Key;

constexpr int kStepsPerState = 60;
constexpr int kMaxMergePasses = 8;

void AppendEdge(const Automaton::Edge& edge, std::vector<Automaton::Edge>& edges) {
  if (!edges.empty() && edges.back().target == edge.target && edges.back().last + 1 == edge.first) {
    edges.back().last = edge.last;
  } else {
    edges.push_back(edge);
  }
}

// Accepts what `left` does, if `right` gives the answer that is wanted.
class Product : public Automaton::Machine {
 public:
  Product(const Automaton& left, const Automaton& right, bool wanted)
      : left_(left), right_(right), wanted_(wanted) {}

  bool Accepts(const Key& state) override {
    return left_.IsAccepting(state[0]) && right_.IsAccepting(state[1]) == wanted_;
  }

  void AddCuts(const Key& state, std::vector<char32_t>& cuts) override {
    left_.AddCuts(state[0], cuts);
    right_.AddCuts(state[1], cuts);
  }

  std::optional<Key> Step(const Key& state, char32_t character) override {
    const int left = left_.Next(state[0], character);
    const int right = right_.Next(state[1], character);
    if (left == Automaton::kDead || (wanted_ && right == Automaton::kDead)) return std::nullopt;
    return Key{left, right};
  }

 private:
  const Automaton& left_;
  const Automaton& right_;
  bool wanted_;
};

}  // namespace

Automaton::Automaton(std::vector<State> states) : states_(std::move(states)) {
  RemoveDeadStates();
  for (int pass = 0; pass < kMaxMergePasses && MergeEqualStates(); ++pass) {
  }
}

Automaton Automaton::Explore(Machine& machine, Key start, Effort& effort) {
  absl::flat_hash_map<Key, int> numbers = {{start, 0}};
  std::vector<Key> keys = {std::move(start)};
  std::vector<State> states;
  while (states.size() < keys.size()) {
    const Key key = keys[states.size()];
    State& state = states.emplace_back(State{.accepting = machine.Accepts(key)});
    std::vector<char32_t> cuts = {0, kLastCharacter + 1};
    machine.AddCuts(key, cuts);
    if (!effort.Spend(kStepsPerState + cuts.size())) return {};
    std::ranges::sort(cuts);
    cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());

    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      std::optional<Key> next = machine.Step(key, cuts[i]);
      if (!effort.Spend(key.size() + (next ? next->size() : 0))) return {};
      if (!next) continue;
      const auto [entry, is_new] = numbers.try_emplace(*next, keys.size());
      if (is_new) keys.push_back(*std::move(next));
      AppendEdge({cuts[i], cuts[i + 1] - 1, entry->second}, state.edges);
    }
  }
  return Automaton(std::move(states));
}

Automaton Automaton::AnyTextOf(const CharSet& set) {
  State loop{.accepting = true};
  for (const auto& [first, last] : set.ranges()) loop.edges.push_back({first, last, 0});
  return Automaton({loop});
}

Automaton Automaton::OneOf(std::span<const std::string> texts, Effort& effort) {
  // In this order, a text can only follow the last edge of a state or add one after it.
  std::vector<std::string_view> sorted(texts.begin(), texts.end());
  std::ranges::sort(sorted);
  std::vector<State> trie(1);
  for (std::string_view text : sorted) {
    if (!effort.Spend(kStepsPerState * (1 + text.size()))) return {};
    int state = 0;
    while (!text.empty()) {
      const char32_t character = PopFirstCharacter(text);
      if (trie[state].edges.empty() || trie[state].edges.back().first != character) {
        trie[state].edges.push_back({character, character, static_cast<int>(trie.size())});
        trie.emplace_back();
      }
      state = trie[state].edges.back().target;
    }
    trie[state].accepting = true;
  }
  return Automaton(std::move(trie));
}

Automaton Automaton::Intersect(const Automaton& other, Effort& effort) const {
  Product product(*this, other, true);
  return Explore(product, {start(), other.start()}, effort);
}

Automaton Automaton::Without(const Automaton& other, Effort& effort) const {
  Product product(*this, other, false);
  return Explore(product, {start(), other.start()}, effort);
}

Automaton Automaton::Complement(Effort& effort) const {
  return AnyTextOf(CharSet::All()).Without(*this, effort);
}

bool Automaton::Accepts(std::string_view text) const {
  int state = start();
  while (!text.empty() && state != kDead) state = Next(state, PopFirstCharacter(text));
  return IsAccepting(state);
}

int Automaton::Next(int state, char32_t character) const {
  if (state == kDead) return kDead;
  const std::vector<Edge>& edges = states_[state].edges;
  const auto edge = std::ranges::lower_bound(edges, character, {}, &Edge::last);
  return edge != edges.end() && edge->first <= character ? edge->target : kDead;
}

void Automaton::AddCuts(int state, std::vector<char32_t>& cuts) const {
  if (state == kDead) return;
  for (const Edge& edge : states_[state].edges)
    cuts.insert(cuts.end(), {edge.first, edge.last + 1});
}

void Automaton::RemoveDeadStates() {
  std::vector<std::vector<int>> sources(states_.size());
  std::vector<int> alive;
  for (int state = 0; state < std::ssize(states_); ++state) {
    if (states_[state].accepting) alive.push_back(state);
    for (const Edge& edge : states_[state].edges) sources[edge.target].push_back(state);
  }
  std::vector<int> replacements(states_.size(), kDead);
  while (!alive.empty()) {
    const int state = alive.back();
    alive.pop_back();
    if (std::exchange(replacements[state], state) != kDead) continue;
    alive.insert(alive.end(), sources[state].begin(), sources[state].end());
  }
  Renumber(replacements);
}

// Merges states with the same edges, from the last to the first. That is not always minimal, but
// it takes linear time, even for the long chains that counted repetitions make.
bool Automaton::MergeEqualStates() {
  std::vector<int> replacements(states_.size());
  std::iota(replacements.begin(), replacements.end(), 0);
  absl::flat_hash_map<Key, int> state_with;
  for (int state = std::ssize(states_) - 1; state >= 0; --state) {
    std::vector<Edge> edges;
    for (const auto& [first, last, target] : states_[state].edges) {
      AppendEdge({first, last, replacements[target]}, edges);
    }
    Key signature = {states_[state].accepting};
    for (const auto& [first, last, target] : edges) {
      signature.insert(signature.end(), {static_cast<int>(first), static_cast<int>(last), target});
    }
    replacements[state] = state_with.try_emplace(std::move(signature), state).first->second;
  }
  if (state_with.size() == states_.size()) return false;
  Renumber(replacements);
  return true;
}

// Keeps what the start reaches once each state is replaced, in breadth-first order.
void Automaton::Renumber(const std::vector<int>& replacements) {
  const std::vector<State> old = std::exchange(states_, {});
  std::vector<int> numbers(old.size(), kDead);
  std::vector<int> reached;
  const auto number = [&](int state) {
    state = replacements[state];
    if (state == kDead) return kDead;
    if (numbers[state] == kDead) {
      numbers[state] = std::ssize(reached);
      reached.push_back(state);
    }
    return numbers[state];
  };
  number(0);
  while (states_.size() < reached.size()) {
    const State& before = old[reached[states_.size()]];
    State& state = states_.emplace_back(State{.accepting = before.accepting});
    for (const auto& [first, last, target] : before.edges) {
      if (const int next = number(target); next != kDead)
        AppendEdge({first, last, next}, state.edges);
    }
  }
}

}  // namespace cistern::pieces
