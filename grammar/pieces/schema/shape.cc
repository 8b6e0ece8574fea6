#include "grammar/pieces/schema/shape.h"

#include <algorithm>
#include <functional>

#include "grammar/pieces/schema/validation.h"

namespace cistern::pieces {
namespace {

struct PropertyKey {
  const std::string* name;  // Null for a name that no part lists.
  std::function<Verdict(const Pattern&)> matches;
};

// Whether the schema's own `properties` or `patternProperties` speak of the key.
Verdict Covers(const Schema& schema, const PropertyKey& key) {
  if (key.name != nullptr && schema.properties.contains(*key.name)) return Verdict::kYes;
  Verdict covers = Verdict::kNo;
  for (const auto& [pattern, unused] : schema.pattern_properties)
    covers = std::max(covers, key.matches(*pattern));
  return covers;
}

// Whether `schema`, or a part of the shape that it combines, exempts the key from its
// `unevaluatedProperties`.
bool Evaluates(const Schema& schema, const Shape& shape, const PropertyKey& key) {
  Conjunction reached = {&schema};
  const auto reach = [&](const Schema* part) {
    if (std::ranges::count(shape.parts, part) > std::ranges::count(reached, part))
      reached.push_back(part);
  };
  for (size_t i = 0; i < reached.size(); ++i) {
    const Schema& part = *reached[i];
    if (part.other_properties != nullptr || (i > 0 && part.unevaluated_properties != nullptr) ||
        Covers(part, key) == Verdict::kYes) {
      return true;
    }
    std::ranges::for_each(part.all_of, reach);
    for (const Union& group : part.unions) std::ranges::for_each(group.branches, reach);
  }
  return false;
}

Conjunction SchemasFor(const Shape& shape, const PropertyKey& key, Purpose purpose) {
  const bool writing = purpose == Purpose::kWrite;
  Conjunction schemas;
  for (const Schema* part : shape.parts) {
    if (key.name != nullptr && part->properties.contains(*key.name))
      schemas.push_back(part->properties.at(*key.name));
    for (const auto& [pattern, schema] : part->pattern_properties) {
      if (key.matches(*pattern) >= (writing ? Verdict::kMaybe : Verdict::kYes))
        schemas.push_back(schema);
    }
    if (part->other_properties != nullptr &&
        Covers(*part, key) <= (writing ? Verdict::kMaybe : Verdict::kNo)) {
      schemas.push_back(part->other_properties);
    }
    if (writing && part->unevaluated_properties != nullptr && !Evaluates(*part, shape, key)) {
      schemas.push_back(part->unevaluated_properties);
    }
  }
  return schemas;
}

}  // namespace

std::optional<std::span<const Constant>> Shape::Candidates() const {
  if (type == kBoolean || type == kNull) return WordConstants();
  std::optional<std::span<const Constant>> fewest;
  for (const Schema* part : parts) {
    if (part->constants && (!fewest || part->constants->values.size() < fewest->size())) {
      fewest = part->constants->values;
    }
  }
  return fewest;
}

std::vector<std::string> Shape::Names() const {
  std::vector<std::string> names;
  absl::flat_hash_set<std::string_view> seen;
  for (const auto list : {&Schema::names, &Schema::required}) {
    for (const Schema* part : parts) {
      for (const std::string& name : part->*list) {
        if (seen.insert(name).second) names.push_back(name);
      }
    }
  }
  return names;
}

bool Shape::Mentions(const std::string& name) const {
  return std::ranges::any_of(parts, [&](const Schema* part) {
    return part->properties.contains(name) || std::ranges::count(part->required, name) > 0;
  });
}

Conjunction Shape::Item(size_t index) const {
  Conjunction schemas;
  for (const Schema* part : parts) {
    if (const Schema* item = part->ItemAt(index)) schemas.push_back(item);
  }
  return schemas;
}

Conjunction Shape::Property(const std::string& name, Purpose purpose, Workspace& workspace) const {
  if (!workspace.effort().Spend(parts.size())) return {};
  for (const Schema* part : parts) {
    if (part->property_names == nullptr) continue;
    const Verdict verdict = ValidateName(*part->property_names, name, workspace.effort());
    if (verdict <= (purpose == Purpose::kWrite ? Verdict::kMaybe : Verdict::kNo))
      return {workspace.never()};
  }
  return SchemasFor(*this, {&name, [&](const Pattern& pattern) { return pattern.Matches(name); }},
                    purpose);
}

Conjunction Shape::OtherProperty(std::span<const Pattern* const> matched) const {
  const auto matches = [&](const Pattern& pattern) {
    return std::ranges::count(matched, &pattern) > 0 ? Verdict::kYes : Verdict::kNo;
  };
  return SchemasFor(*this, {nullptr, matches}, Purpose::kWrite);
}

}  // namespace cistern::pieces
