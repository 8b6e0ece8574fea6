#include "grammar/pieces/text/regex.h"

#include <algorithm>
#include <map>
#include <set>

namespace cistern::pieces {
namespace {

using Kind = RegexNode::Kind;

constexpr int kStepsPerNode = 20;
constexpr int kStepsPerThread = 4;

struct Setting {
  bool starts_anywhere = false;
  bool ends_anywhere = false;
  bool at_text_start = true;  // A lookahead's own text may begin later.
  Reading reading = Reading::kNarrow;
};

Automaton Determinize(const RegexNode& regex, Setting setting, Effort& effort);

// A nondeterministic automaton, run on all its paths at once. Each path is a thread: a node, and
// the state of each lookahead that the path has passed and that is not yet decided.
class Threads : public Automaton::Machine {
 public:
  Threads(const RegexNode& regex, Setting setting, Effort& effort)
      : setting_(setting), effort_(effort) {
    int end = Add({});  // kAccept.
    if (setting.ends_anywhere) end = rest_of_text_ = AddAnyText(end);
    start_ = Build(regex, end);
    if (setting.starts_anywhere) start_ = AddAnyText(start_);
  }

  Key Start() const { return Pack({{start_}}, setting_.at_text_start); }

  bool Accepts(const Key& state) override {
    return std::ranges::any_of(Spread(state, /*at_end=*/true), [&](const Thread& thread) {
      for (size_t i = 1; i < thread.size(); i += 2) {
        if (!lookaheads_[thread[i]].IsAccepting(thread[i + 1])) return false;
      }
      return thread[0] == kAccept;
    });
  }

  void AddCuts(const Key& state, std::vector<char32_t>& cuts) override {
    inside_line_ = Spread(state, /*at_end=*/false);
    // Python's $ also matches before a final line feed. Any line feed is a simple superset.
    before_line_feed_ = Spread(state, /*at_end=*/setting_.reading == Reading::kWide);
    cuts.insert(cuts.end(), {U'\n', U'\n' + 1});
    for (const Thread& thread : inside_line_) {
      for (const auto& [first, last] : nodes_[thread[0]].characters->ranges()) {
        cuts.insert(cuts.end(), {first, last + 1});
      }
      for (size_t i = 1; i < thread.size(); i += 2)
        lookaheads_[thread[i]].AddCuts(thread[i + 1], cuts);
    }
  }

  // For the state whose cuts were last asked for.
  std::optional<Key> Step(const Key& /*state*/, char32_t character) override {
    std::set<Thread> next;
    for (const Thread& thread : character == '\n' ? before_line_feed_ : inside_line_) {
      effort_.Spend(thread.size());
      const Node& node = nodes_[thread[0]];
      if (!node.characters->Contains(character)) continue;
      std::set<std::pair<int, int>> undecided;
      for (size_t i = 1; i < thread.size(); i += 2) {
        undecided.emplace(thread[i], lookaheads_[thread[i]].Next(thread[i + 1], character));
      }
      if (auto moved = MakeThread(node.next[0], undecided)) next.insert(*std::move(moved));
    }
    if (next.empty()) return std::nullopt;
    // Once one path has matched for good, the others make no difference.
    if (next.contains({rest_of_text_})) next = {{rest_of_text_}};
    return Pack(next, /*at_start=*/false);
  }

 private:
  // A node, then pairs of an index in lookaheads_ and a state of that automaton.
  using Thread = std::vector<int>;

  static constexpr int kAccept = 0;
  static constexpr int kEndOfThread = -1;

  struct Node {
    Kind kind = Kind::kChoice;
    std::vector<int> next;
    const CharSet* characters = nullptr;
    int lookahead = 0;  // The next one is the same lookahead at the start of the text.
  };

  int Add(Node node) {
    effort_.Spend(kStepsPerNode);
    if (node.characters == nullptr) node.characters = &no_characters_;
    nodes_.push_back(std::move(node));
    return std::ssize(nodes_) - 1;
  }

  int AddAnyText(int next) {
    const int loop = Add({.next = {next}});
    const int character = Add({Kind::kCharacter, {loop}, &all_characters_});
    nodes_[loop].next.push_back(character);
    return loop;
  }

  // Returns the node from which `regex` is matched and then `next`.
  int Build(const RegexNode& regex, int next) {
    if (!effort_.Spend(1)) return next;
    switch (regex.kind) {
      case Kind::kCharacter:
        return Add(
            {regex.kind, {next}, setting_.reading == Reading::kWide ? &regex.wide : &regex.narrow});
      case Kind::kSequence:
        for (size_t i = regex.children.size(); i-- > 0;) next = Build(regex.children[i], next);
        return next;
      case Kind::kChoice: {
        Node choice;
        for (const RegexNode& child : regex.children) choice.next.push_back(Build(child, next));
        return choice.next.size() == 1 ? choice.next[0] : Add(std::move(choice));
      }
      case Kind::kRepeat:
        return BuildRepeat(regex.children[0], regex.counts, next);
      case Kind::kStart:
      case Kind::kEnd:
        return Add({regex.kind, {next}});
      case Kind::kLookahead:
      case Kind::kNegativeLookahead:
        return Add({.kind = Kind::kLookahead, .next = {next}, .lookahead = AddLookahead(regex)});
    }
    return next;
  }

  int BuildRepeat(const RegexNode& body, Counts counts, int next) {
    int start = next;
    if (counts.bounded()) {
      for (int i = counts.min; i < counts.max && !effort_.exhausted(); ++i) {
        start = Add({.next = {Build(body, start), next}});
      }
    } else {
      start = Add({.next = {next}});
      const int again = Build(body, start);
      nodes_[start].next.push_back(again);
    }
    for (int i = 0; i < counts.min && !effort_.exhausted(); ++i) start = Build(body, start);
    return start;
  }

  // A lookahead becomes an automaton that all the rest of the text must satisfy.
  int AddLookahead(const RegexNode& regex) {
    const auto [entry, is_new] = lookahead_of_.emplace(&regex, lookaheads_.size());
    if (!is_new) return entry->second;
    const bool negative = regex.kind == Kind::kNegativeLookahead;
    const bool wide = (setting_.reading == Reading::kWide) != negative;
    for (const bool at_start : {false, true}) {
      const Setting setting = {.ends_anywhere = true,
                               .at_text_start = at_start,
                               .reading = wide ? Reading::kWide : Reading::kNarrow};
      const Automaton matches = Determinize(regex.children[0], setting, effort_);
      lookaheads_.push_back(negative ? matches.Complement(effort_) : matches);
    }
    return entry->second;
  }

  // None if a lookahead has failed. One that can no longer fail is dropped.
  std::optional<Thread> MakeThread(int node, const std::set<std::pair<int, int>>& undecided) const {
    Thread thread = {node};
    for (const auto& [lookahead, state] : undecided) {
      if (state == Automaton::kDead) return std::nullopt;
      const auto& [accepting, edges] = lookaheads_[lookahead].states()[state];
      const bool met = accepting && edges.size() == 1 && edges[0].target == state &&
                       edges[0].first == 0 && edges[0].last == kLastCharacter;
      if (!met) thread.insert(thread.end(), {lookahead, state});
    }
    return thread;
  }

  static Key Pack(const std::set<Thread>& threads, bool at_start) {
    Key key = {at_start};
    for (const Thread& thread : threads) {
      key.insert(key.end(), thread.begin(), thread.end());
      key.push_back(kEndOfThread);
    }
    return key;
  }

  // The threads that wait for a character, or have matched, after all moves that take none.
  std::vector<Thread> Spread(const Key& state, bool at_end) {
    const bool at_start = state[0] != 0;
    std::vector<Thread> pending;
    for (auto begin = state.begin() + 1; begin != state.end();) {
      const auto end = std::find(begin, state.end(), kEndOfThread);
      pending.emplace_back(begin, end);
      begin = end + 1;
    }
    std::set<Thread> seen;
    std::vector<Thread> waiting;
    while (!pending.empty() && effort_.Spend(kStepsPerThread * pending.back().size())) {
      Thread thread = std::move(pending.back());
      pending.pop_back();
      if (!seen.insert(thread).second) continue;
      const Node& node = nodes_[thread[0]];
      if (node.kind == Kind::kCharacter || thread[0] == kAccept) {
        waiting.push_back(std::move(thread));
        continue;
      }
      if ((node.kind == Kind::kStart && !at_start) || (node.kind == Kind::kEnd && !at_end))
        continue;
      if (node.kind == Kind::kLookahead && !Begin(node.lookahead + at_start, thread)) continue;
      for (const int next : node.next) pending.emplace_back(thread)[0] = next;
    }
    return waiting;
  }

  bool Begin(int lookahead, Thread& thread) const {
    const int start = lookaheads_[lookahead].start();
    for (size_t i = 1; i < thread.size(); i += 2) {
      if (thread[i] == lookahead && thread[i + 1] == start) return true;
    }
    thread.insert(thread.end(), {lookahead, start});
    return start != Automaton::kDead;
  }

  const Setting setting_;
  Effort& effort_;
  const CharSet no_characters_;
  const CharSet all_characters_ = CharSet::All();
  std::vector<Node> nodes_;
  std::vector<Automaton> lookaheads_;
  std::map<const RegexNode*, int> lookahead_of_;
  int start_ = 0;
  int rest_of_text_ = -1;  // The node that takes any text after a match, if one may follow.
  std::vector<Thread> inside_line_;
  std::vector<Thread> before_line_feed_;
};

Automaton Determinize(const RegexNode& regex, Setting setting, Effort& effort) {
  Threads threads(regex, setting, effort);
  return Automaton::Explore(threads, threads.Start(), effort);
}

}  // namespace

Automaton RegexAutomaton(const RegexNode& regex, Extent extent, Reading reading, Effort& effort) {
  const bool anywhere = extent == Extent::kAnyPart;
  return Determinize(
      regex, {.starts_anywhere = anywhere, .ends_anywhere = anywhere, .reading = reading}, effort);
}

Automaton KnownRegex(std::string_view pattern, Effort& effort) {
  const absl::StatusOr<RegexNode> regex = ParseRegex(pattern, effort);
  return regex.ok() ? RegexAutomaton(*regex, Extent::kWhole, Reading::kNarrow, effort)
                    : Automaton();
}

}  // namespace cistern::pieces
