#include "grammar/pieces/schema/members.h"

#include <algorithm>

#include "grammar/pieces/schema/validation.h"

namespace cistern::pieces {
namespace {

// Names that match the same patterns of `patternProperties`.
struct Region {
  Automaton names;
  std::vector<const Pattern*> matched;
};

// Whether a name that matches no list and no pattern is written.
bool IsOpen(const Shape& object, int num_named) {
  const auto asks_for_others = [](const Schema* part) {
    return part->other_properties != nullptr || part->unevaluated_properties != nullptr;
  };
  return std::ranges::any_of(object.parts, asks_for_others) ||
         std::ranges::none_of(object.parts, &Schema::lists_properties) ||
         object.Merged(&Schema::num_properties).min > num_named;
}

bool ForbidsOthers(const Schema* part) {
  return part->pattern_properties.empty() && part->other_properties != nullptr &&
         part->other_properties->types == 0;
}

// A name on which validators disagree is in no region.
std::vector<Region> SplitByPatterns(Automaton names, const Shape& object, Workspace& workspace) {
  Effort& effort = workspace.effort();
  std::vector<Region> regions = {{std::move(names)}};
  for (const Schema* part : object.parts) {
    for (const auto& [pattern, unused] : part->pattern_properties) {
      for (Region& region : std::exchange(regions, {})) {
        regions.push_back({region.names.Without(pattern->wide, effort), region.matched});
        region.matched.push_back(pattern);
        regions.push_back({region.names.Intersect(pattern->narrow, effort), region.matched});
      }
      std::erase_if(regions, [](const Region& region) { return region.names.empty(); });
      workspace.BlameIfExhausted(part->path, "patternProperties");
    }
  }
  return regions;
}

}  // namespace

Members MembersOf(const Shape& object, ShapeFinder& finder, Workspace& workspace) {
  Effort& effort = workspace.effort();
  std::vector<std::string> names = object.Names();
  absl::flat_hash_set<std::string_view> required;
  Conjunction name_schemas;
  bool has_patterns = false;
  for (const Schema* part : object.parts) {
    required.insert(part->required.begin(), part->required.end());
    if (part->property_names != nullptr) name_schemas.push_back(part->property_names);
    has_patterns = has_patterns || !part->pattern_properties.empty();
  }

  Members members = {.counts = object.Merged(&Schema::num_properties)};
  const bool open = IsOpen(object, std::ssize(names));
  if ((open || has_patterns) && std::ranges::none_of(object.parts, ForbidsOthers)) {
    const Alternatives allowed = finder.Find(name_schemas, kString);
    for (const Constant* name : allowed.constants) {
      if (!object.Mentions(TextOf(*name))) names.push_back(TextOf(*name));
    }
    const Automaton listed = Automaton::OneOf(names, effort);
    for (const Shape& shape : allowed.shapes) {
      const Texts texts = TextsOf(shape, workspace);
      for (Region& region :
           SplitByPatterns(texts.automaton.Without(listed, effort), object, workspace)) {
        if (!open && region.matched.empty()) continue;
        members.others.push_back(
            {{std::move(region.names), texts.length}, object.OtherProperty(region.matched)});
      }
    }
  }
  for (const std::string& name : names) {
    members.named.push_back(
        {name, object.Property(name, Purpose::kWrite, workspace), required.contains(name)});
  }
  return members;
}

Texts TextsOf(const Shape& string, Workspace& workspace) {
  Texts texts = {.length = string.Merged(&Schema::length)};
  bool is_first = true;
  for (const Schema* part : string.parts) {
    if (part->pattern == nullptr) continue;
    const Automaton& own = part->pattern->narrow;
    texts.automaton =
        std::exchange(is_first, false) ? own : texts.automaton.Intersect(own, workspace.effort());
    workspace.effort().Spend(own.states().size());
    workspace.BlameIfExhausted(part->path, "pattern");
  }
  return texts;
}

}  // namespace cistern::pieces
