#include "grammar/compile/packed_grammar.h"

#include <grammar_functor.h>
#include <grammar_impl.h>

#include <tuple>
#include <vector>

#include "common/grammars/wire.h"

namespace cistern {
namespace {

using Impl = xgrammar::Grammar::Impl;

// A rule's part of the one automaton.
struct RuleAutomaton {
  int32_t start;
  std::vector<int32_t> ends;
  int32_t num_edges;
  int32_t num_states;
};

struct Packed {
  std::vector<Impl::Rule> rules;
  std::vector<Impl::SuffixStopInfo> suffixes;
  std::vector<int32_t> expressions;
  std::vector<int32_t> expression_starts;
  int32_t root;
  std::vector<int32_t> nullable_rules;
  bool has_token_edges;

  std::vector<xgrammar::FSMEdge> edges;
  std::vector<int32_t> edge_starts;  // By state, and then their end.
  std::vector<int32_t> edge_data;
  std::vector<RuleAutomaton> automata;
};

// Exchanges the fields that need no converting. The private ones are reached through the table of
// members that XGrammar keeps for its JSON.
void SwapFields(Packed& packed, Impl& grammar) {
  constexpr auto kMembers = xgrammar::member_trait<Impl>::members;
  std::swap(packed.rules, grammar.*std::get<0>(kMembers));
  std::swap(packed.suffixes, grammar.*std::get<1>(kMembers));
  std::swap(packed.expressions, grammar.*std::get<2>(kMembers));
  std::swap(packed.expression_starts, grammar.*std::get<3>(kMembers));
  std::swap(packed.root, grammar.*std::get<4>(kMembers));
  std::swap(packed.nullable_rules, grammar.allow_empty_rule_ids);
  std::swap(packed.has_token_edges, grammar.has_token_edges);
}

}  // namespace

std::string OptimizeAndPack(const xgrammar::Grammar& grammar) {
  xgrammar::Grammar optimized = xgrammar::GrammarOptimizer::Apply(grammar);
  Packed packed{.edge_starts = {0}, .edge_data = optimized->complete_fsm.GetEdgeAuxData()};
  SwapFields(packed, *optimized.ImplPtr());
  for (int state = 0; state < optimized->complete_fsm.NumStates(); ++state) {
    const auto edges = optimized->complete_fsm.GetEdges(state);
    packed.edges.insert(packed.edges.end(), edges.begin(), edges.end());
    packed.edge_starts.push_back(static_cast<int32_t>(packed.edges.size()));
  }
  for (const auto& rule : optimized->per_rule_fsms) {
    packed.automata.push_back({rule.value().GetFsm().GetStart(), rule->GetFsm().GetEnds(),
                               rule->GetEdgeNum(), rule->GetNodeNum()});
  }
  return wire::Encode(packed);
}

std::optional<xgrammar::Grammar> Unpack(std::string_view bytes) {
  std::optional<Packed> packed = wire::Decode<Packed>(bytes);
  if (!packed) return std::nullopt;
  auto grammar = std::make_shared<Impl>();
  SwapFields(*packed, *grammar);
  grammar->complete_fsm =
      xgrammar::CompactFSM(xgrammar::Compact2DArray<xgrammar::FSMEdge>::FromDataAndIndptr(
                               std::move(packed->edges), std::move(packed->edge_starts)),
                           std::move(packed->edge_data));
  grammar->per_rule_fsms.reserve(packed->automata.size());
  for (RuleAutomaton& rule : packed->automata) {
    grammar->per_rule_fsms.emplace_back(
        std::in_place,
        xgrammar::CompactFSMWithStartEnd(grammar->complete_fsm, rule.start, std::move(rule.ends)),
        rule.num_edges, rule.num_states);
  }
  grammar->optimized = true;
  return xgrammar::Grammar(std::move(grammar));
}

}  // namespace cistern
