#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/pieces/text/char_set.h"
#include "grammar/pieces/text/effort.h"

namespace cistern::pieces {

// A deterministic finite automaton over code points. Patterns, formats, number ranges and sets of
// names all become one, so that they can be intersected and complemented exactly.
class Automaton {
 public:
  static constexpr int kDead = -1;

  struct Edge {
    char32_t first;
    char32_t last;
    int target;

    auto operator<=>(const Edge&) const = default;
  };

  struct State {
    bool accepting = false;
    std::vector<Edge> edges;  // In order of their characters.

    auto operator<=>(const State&) const = default;
  };

  // An automaton whose states are computed as they are reached.
  class Machine {
   public:
    using Key = std::vector<int>;

    virtual ~Machine() = default;
    virtual bool Accepts(const Key& state) = 0;

    // Adds each character that may lead elsewhere than the one before it does.
    virtual void AddCuts(const Key& state, std::vector<char32_t>& cuts) = 0;

    // Called after AddCuts for the same state, once for each cut.
    virtual std::optional<Key> Step(const Key& state, char32_t character) = 0;
  };

  // Accepts nothing.
  Automaton() = default;

  static Automaton Explore(Machine& machine, Machine::Key start, Effort& effort);
  static Automaton AnyTextOf(const CharSet& set);
  static Automaton OneOf(std::span<const std::string> texts, Effort& effort);

  Automaton Intersect(const Automaton& other, Effort& effort) const;
  Automaton Without(const Automaton& other, Effort& effort) const;
  Automaton Complement(Effort& effort) const;

  bool Accepts(std::string_view text) const;

  // These three take kDead as a state too.
  bool IsAccepting(int state) const { return state != kDead && states_[state].accepting; }
  int Next(int state, char32_t character) const;
  void AddCuts(int state, std::vector<char32_t>& cuts) const;

  // Compares the states, and not the texts.
  auto operator<=>(const Automaton&) const = default;

  bool empty() const { return states_.empty(); }
  int start() const { return empty() ? kDead : 0; }

  // Each can reach an accepting one.
  const std::vector<State>& states() const { return states_; }

 private:
  explicit Automaton(std::vector<State> states);

  void RemoveDeadStates();
  bool MergeEqualStates();
  void Renumber(const std::vector<int>& replacements);

  std::vector<State> states_;
};

}  // namespace cistern::pieces
