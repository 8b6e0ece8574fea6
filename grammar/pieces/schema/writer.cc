#include "grammar/pieces/schema/writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "grammar/pieces/schema/members.h"
#include "grammar/pieces/schema/notation.h"
#include "grammar/pieces/schema/numbers.h"
#include "grammar/pieces/schema/validation.h"

namespace cistern::pieces {
namespace {

// A set needs a rule for each subset of its values.
constexpr size_t kMaxUniqueValues = 8;

// A limit on properties needs a rule for each count.
constexpr int kMaxCountedProperties = 256;

Sequence Join(std::initializer_list<Sequence> parts) {
  Sequence joined;
  for (const Sequence& part : parts) joined.insert(joined.end(), part.begin(), part.end());
  return joined;
}

// `has` is true of one part.
const std::string& PathOfPart(const Shape& shape, const auto& has) {
  return (*std::ranges::find_if(shape.parts, has))->path;
}

class Writer {
 public:
  Writer(const GrammarPiece& piece, Workspace& workspace)
      : workspace_(workspace),
        effort_(workspace.effort()),
        rules_(effort_),
        finder_(workspace),
        notation_(MakeNotation(piece, rules_, effort_)) {}

  std::string Write(const Schema& schema) {
    const Symbol root = Value({&schema}, *notation_);
    // A queue, so that a deep schema takes no stack.
    for (size_t i = 0; i < values_.size() && !effort_.exhausted(); ++i) {
      const PendingValue& value = values_[i];
      rules_.Define(value.rule, ChoicesFor(value.schemas, *value.notation));
      workspace_.BlameIfExhausted(value.schemas.empty() ? schema.path : value.schemas[0]->path, "");
    }
    workspace_.BlameIfExhausted(schema.path, "");
    if (effort_.exhausted()) return "";

    const std::vector<int> dead_ends = rules_.RemoveDeadEnds(root);
    if (dead_ends.empty()) return rules_.Print(root);
    std::string path = schema.path;
    for (const int rule : dead_ends) {
      const auto value = std::ranges::lower_bound(
          values_, rule, {}, [](const PendingValue& each) { return each.rule.rule; });
      if (value == values_.end() || value->rule.rule != rule || value->schemas.empty()) continue;
      if (value->schemas[0] != workspace_.never()) path = value->schemas[0]->path;
    }
    workspace_.Refuse({path}, "is unsatisfiable: it allows no value that can be written");
    return "";
  }

 private:
  struct PendingValue {
    Symbol rule;
    Conjunction schemas;
    Notation* notation;
  };

  // The rule is defined later. One set of schemas has one rule, which ends any recursion.
  Symbol Value(const Conjunction& schemas, Notation& notation) {
    effort_.Spend(schemas.size());
    std::set<const Schema*> key;
    Conjunction distinct;
    for (const Schema* schema : schemas) {
      if (key.insert(schema).second) distinct.push_back(schema);
    }
    const auto [entry, is_new] = rule_of_.try_emplace({&notation, std::move(key)});
    if (is_new) {
      entry->second = rules_.Declare();
      values_.push_back({entry->second, std::move(distinct), &notation});
    }
    return entry->second;
  }

  Choices ChoicesFor(const Conjunction& schemas, Notation& notation) {
    const Alternatives found = finder_.Find(schemas, notation.types());
    Types rivals = 0;
    for (const Constant* constant : found.constants) rivals |= constant->type & ~kString;
    for (const Shape& shape : found.shapes) rivals |= shape.type & ~kString;

    Choices choices = ConstantChoices(found.constants, notation, rivals);
    for (const Shape& shape : found.shapes) {
      if (effort_.exhausted()) break;
      if (shape.type == kString) {
        choices.push_back(notation.String(TextsOf(shape, workspace_), rivals));
      } else {
        const Symbol value = shape.type == kObject  ? Object(shape, notation)
                             : shape.type == kArray ? Array(shape, notation)
                                                    : Number(shape);
        choices.push_back(Join({{value}, notation.AfterValue()}));
      }
    }
    return choices;
  }

  Choices ConstantChoices(std::span<const Constant* const> constants, Notation& notation,
                          Types rivals) {
    Choices choices;
    std::vector<std::string> strings;
    std::vector<std::string> scalars;
    for (const Constant* constant : constants) {
      if (constant->type == kString) {
        strings.push_back(TextOf(*constant));
      } else if ((constant->type & (kObject | kArray)) != 0) {
        choices.push_back(Join({Container(*constant->value, notation), notation.AfterValue()}));
      } else if ((constant->type & kNumber) != 0) {
        scalars.push_back(constant->key);
      } else {
        std::ranges::move(notation.Word(constant->key), std::back_inserter(scalars));
      }
    }
    if (!strings.empty()) choices.push_back(notation.String(std::move(strings), rivals));
    if (!scalars.empty())
      choices.push_back(Join({{rules_.OneOf(std::move(scalars))}, notation.AfterValue()}));
    return choices;
  }

  Symbol Exactly(const Constant& constant, Notation& notation) {
    const Constant* const only[] = {&constant};
    return rules_.Add(ConstantChoices(only, notation, /*rivals=*/0));
  }

  // A constant array or object.
  Sequence Container(const Json& json, Notation& notation) {
    const Punctuation marks = notation.PunctuationOf(json.is_object() ? kObject : kArray);
    Sequence sequence = marks.open;
    const auto append = [&](const Sequence& more) {
      sequence.insert(sequence.end(), more.begin(), more.end());
    };
    for (auto each = json.begin(); each != json.end() && !effort_.exhausted(); ++each) {
      if (each != json.begin()) append(marks.between);
      if (json.is_object()) append(notation.Name(each.key()));
      append({Exactly(MakeConstant(*each), notation.inner())});
    }
    append(json.empty() ? marks.close_empty : marks.close);
    return sequence;
  }

  Symbol Number(const Shape& shape) {
    const Interval interval = shape.Merged(&Schema::interval);
    std::vector<double> divisors;
    for (const Schema* part : shape.parts) {
      if (part->multiple_of) divisors.push_back(*part->multiple_of);
    }
    const auto& [lower, upper] = interval;
    const auto [entry, is_new] = numbers_.try_emplace(
        {shape.type, lower.value, lower.exclusive, upper.value, upper.exclusive, divisors});
    if (is_new)
      entry->second =
          TextRule({NumberTexts(shape.type, interval, divisors, effort_)}, {}, rules_, effort_);
    if (!divisors.empty()) {
      workspace_.BlameIfExhausted(
          PathOfPart(shape, [](const Schema* part) { return part->multiple_of.has_value(); }),
          "multipleOf");
    }
    return entry->second;
  }

  Symbol Array(const Shape& shape, Notation& notation) {
    const Counts counts = shape.Merged(&Schema::num_items);
    const Punctuation marks = notation.PunctuationOf(kArray);
    if (counts.empty()) return rules_.Nothing();
    int num_prefix = 0;
    for (const Schema* part : shape.parts)
      num_prefix = std::max<int>(num_prefix, part->prefix_items.size());

    if (counts.max > 1 && std::ranges::any_of(shape.parts, &Schema::unique_items)) {
      const Alternatives items = finder_.Find(shape.Item(0));
      if (num_prefix == 0 && items.shapes.empty() && items.constants.size() <= kMaxUniqueValues) {
        return Set(items.constants, counts, notation);
      }
      workspace_.RefuseIfStrict(
          {PathOfPart(shape, &Schema::unique_items), "uniqueItems"},
          fmt::format("cannot be enforced unless the items are an enum of at most {} values",
                      kMaxUniqueValues));
    }

    // From the end: what follows the first `count` items. The very first is always spelt out, as
    // no comma comes before it.
    int count = std::min(std::max(num_prefix, 1), counts.max);
    Sequence rest = count == 0 ? marks.close_empty : marks.close;
    const auto item = [&](int index) {
      return Sequence{Value(shape.Item(index), notation.inner())};
    };
    if (count < counts.max) {
      rest = Join(
          {{rules_.Repeat(Join({marks.between, item(count)}), counts.After(count))}, marks.close});
    }
    while (count-- > 0) {
      Choices choices;
      if (count >= counts.min) choices.push_back(count == 0 ? marks.close_empty : marks.close);
      choices.push_back(Join({count == 0 ? Sequence() : marks.between, item(count), rest}));
      rest = {rules_.Add(std::move(choices))};
    }
    return rules_.Add({Join({marks.open, rest})});
  }

  // An array of `values` in any order, each at most once.
  Symbol Set(std::span<const Constant* const> values, Counts counts, Notation& notation) {
    const Punctuation marks = notation.PunctuationOf(kArray);
    std::vector<Symbol> items;
    for (const Constant* value : values) items.push_back(Exactly(*value, notation.inner()));
    std::vector<Symbol> after(size_t{1} << values.size());  // By the values that have been written.
    for (size_t written = after.size(); written-- > 0;) {
      const int count = std::popcount(written);
      Choices next;
      for (size_t i = 0; i < items.size() && count < counts.max; ++i) {
        if ((written >> i & 1) == 0) next.push_back({items[i], after[written | size_t{1} << i]});
      }
      Choices choices = {
          Join({count == 0 ? Sequence() : marks.between, {rules_.Add(std::move(next))}})};
      if (count >= counts.min) choices.push_back(count == 0 ? marks.close_empty : marks.close);
      after[written] = rules_.Add(std::move(choices));
    }
    return rules_.Add({Join({marks.open, {after[0]}})});
  }

  Symbol Object(const Shape& shape, Notation& notation) {
    const Members members = MembersOf(shape, finder_, workspace_);
    const int num_named = std::ssize(members.named);
    Counts counts = members.counts;
    // Names that the model chooses may repeat, so together they count for one.
    if (!members.others.empty() && counts.min > num_named + 1) {
      workspace_.RefuseIfStrict(
          {PathOfPart(shape,
                      [&](const Schema* part) { return part->num_properties.min == counts.min; }),
           "minProperties"},
          "cannot be enforced if it needs more than one property that the schema does not name");
      counts.min = 0;
    }
    if (members.others.empty() && counts.max >= num_named) counts.max = Counts::kUnbounded;
    if (counts.bounded())
      counts.max = std::min(counts.max, std::max(counts.min, num_named + kMaxCountedProperties));
    if (counts.empty() || counts.min > num_named + 1) return rules_.Nothing();
    const Punctuation marks = notation.PunctuationOf(kObject);
    return rules_.Add({Join({marks.open, {MemberList(members, counts, notation)}})});
  }

  // What follows an object's opening. It is built from the end, and for each count of members so
  // far that makes a difference: `next` is a member and all after it, and `rest` may also close.
  Symbol MemberList(const Members& members, Counts counts, Notation& notation) {
    const Punctuation marks = notation.PunctuationOf(kObject);
    const int last = counts.bounded() ? counts.max : std::max(counts.min, 1);
    std::vector<Symbol> next(last + 1, rules_.Nothing());
    std::vector<Symbol> rest(last + 1);
    const auto rest_choices = [&](int count, bool may_close) {
      Choices choices = {Join({count == 0 ? Sequence() : marks.between, {next[count]}})};
      if (may_close && count >= counts.min)
        choices.push_back(count == 0 ? marks.close_empty : marks.close);
      return choices;
    };

    Choices others;
    for (const auto& [names, value] : members.others) {
      others.push_back(Join({notation.Name(names), {Value(value, notation.inner())}}));
    }
    const Symbol other = rules_.Add(std::move(others));
    for (int count = last; count >= 0; --count) {
      rest[count] = rules_.Declare();
      if (count < counts.max && count + 1 >= counts.min)
        next[count] = rules_.Add({{other, rest[std::min(count + 1, last)]}});
      rules_.Define(rest[count], rest_choices(count, /*may_close=*/true));
    }

    bool may_close = true;
    for (size_t i = members.named.size(); i-- > 0 && !effort_.exhausted();) {
      const auto& [name, value, required] = members.named[i];
      const Sequence member = Join({notation.Name(name), {Value(value, notation.inner())}});
      may_close = may_close && !required;
      for (int count = 0; count <= last; ++count) {
        Choices choices;
        if (count < counts.max)
          choices.push_back(Join({member, {rest[std::min(count + 1, last)]}}));
        if (!required) choices.push_back({next[count]});
        next[count] = rules_.Add(std::move(choices));
        rest[count] = rules_.Add(rest_choices(count, may_close));
      }
    }
    return rest[0];
  }

  using NumberKey = std::tuple<Types, long double, bool, long double, bool, std::vector<double>>;

  Workspace& workspace_;
  Effort& effort_;
  RuleSet rules_;
  ShapeFinder finder_;
  std::unique_ptr<Notation> notation_;
  std::deque<PendingValue> values_;  // In order of their rules.
  std::map<std::pair<const Notation*, std::set<const Schema*>>, Symbol> rule_of_;
  std::map<NumberKey, Symbol> numbers_;
};

}  // namespace

std::string WriteSchema(const Schema& schema, const GrammarPiece& piece, Workspace& workspace) {
  return Writer(piece, workspace).Write(schema);
}

}  // namespace cistern::pieces
