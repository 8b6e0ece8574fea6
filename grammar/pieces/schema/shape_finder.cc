#include "grammar/pieces/schema/shape_finder.h"

#include <algorithm>

#include "grammar/pieces/schema/validation.h"
#include "grammar/pieces/schema/violations.h"

namespace cistern::pieces {
namespace {

constexpr size_t kMaxShapes = 4096;

// The matcher follows all of a value's shapes at once.
constexpr size_t kMaxShapesWritten = 256;

// How far into items and properties a proof looks for a contradiction.
constexpr int kMaxProofDepth = 6;
constexpr int kMaxItemsInProof = 8;

constexpr int kStepsPerShape = 4;

void Append(Shapes more, Shapes& shapes) { std::ranges::move(more, std::back_inserter(shapes)); }

bool IsImplied(const Shape& shape) {
  Types implied = 0;
  for (const Schema* part : shape.parts) {
    if (part->types != kAllTypes || part->constants) return true;
    implied |= part->implied_types;
  }
  return implied == 0 || (implied & shape.type) != 0;
}

bool HasFormat(const Schema* schema) {
  return schema->advisory != nullptr && schema->advisory->pattern != nullptr;
}

Place PlaceOf(const Shape::Exclusion& exclusion) {
  return {exclusion.owner->path, exclusion.group == nullptr ? "not" : "oneOf"};
}

// The keyword that most likely multiplied a shape.
Place LastCombination(const Shape& shape) {
  Place place = {shape.parts.front()->path};
  for (const Schema* part : shape.parts) {
    if (!part->unions.empty()) place = {part->path, std::string(part->unions.back().keyword)};
  }
  return place;
}

}  // namespace

Alternatives ShapeFinder::Find(const Conjunction& schemas, Types types) {
  Shapes shapes = ApplyAll(schemas, types, Purpose::kWrite);
  if (types == kAllTypes && std::ranges::any_of(shapes, IsImplied))
    std::erase_if(shapes, std::not_fn(IsImplied));

  Alternatives found;
  std::optional<Place> last_emptied;
  absl::flat_hash_set<std::string_view> seen;
  for (Shape& shape : ResolveExclusions(std::move(shapes), last_emptied)) {
    const auto candidates = shape.Candidates();
    if (!candidates) {
      found.shapes.push_back(std::move(shape));
      continue;
    }
    if (!effort_.Spend(candidates->size())) break;
    for (const Constant& constant : *candidates) {
      if ((constant.type & shape.type) == 0 || !seen.insert(constant.key).second) continue;
      const auto accepts = [&](const Schema* each) {
        return Validate(*each, constant, effort_) == Verdict::kYes;
      };
      if (std::ranges::all_of(schemas, accepts)) found.constants.push_back(&constant);
    }
  }

  if (found.shapes.size() > kMaxShapesWritten) {
    workspace_.Refuse(
        LastCombination(found.shapes.back()),
        fmt::format("makes more than {} alternatives for one value", kMaxShapesWritten));
  }
  // With several schemas, this may be one case of a union that simply cannot happen.
  if (found.empty() && last_emptied && schemas.size() == 1 && depth_ == 0 && !effort_.exhausted() &&
      last_emptied->keyword == "oneOf") {
    workspace_.Refuse(*last_emptied,
                      "cannot be enforced: no value was found that matches exactly one branch");
  }
  return found;
}

Shapes ShapeFinder::ApplyAll(const Conjunction& schemas, Types types, Purpose purpose) {
  Shapes shapes;
  for (const Types type : {kObject, kArray, kString, kNumber, kBoolean, kNull}) {
    if ((type & types) != 0) shapes.push_back({type & types});
  }
  for (const Schema* schema : schemas) shapes = Apply(std::move(shapes), *schema, purpose);
  return shapes;
}

Shapes ShapeFinder::Apply(Shapes shapes, const Schema& schema, Purpose purpose) {
  Shapes applied;
  Shapes had_it;
  for (Shape& shape : shapes) {
    if (!effort_.Spend(kStepsPerShape + shape.parts.size())) return {};
    shape.type &= schema.types;
    if (shape.type == 0) continue;
    if (std::ranges::count(shape.parts, &schema) > 0) {
      had_it.push_back(std::move(shape));
      continue;
    }
    shape.parts.push_back(&schema);
    if (schema.negated != nullptr) shape.exclusions.push_back({&schema});
    applied.push_back(std::move(shape));
  }
  if (applied.empty()) return had_it;

  for (const Schema* part : schema.all_of) applied = Apply(std::move(applied), *part, purpose);
  if (schema.advisory != nullptr && purpose == Purpose::kWrite) {
    applied = Apply(std::move(applied), *schema.advisory, purpose);
  }
  for (const Union& group : schema.unions) applied = ApplyUnion(applied, schema, group, purpose);
  Append(std::move(had_it), applied);
  return applied;
}

Shapes ShapeFinder::ApplyUnion(const Shapes& shapes, const Schema& owner, const Union& group,
                               Purpose purpose) {
  Shapes chosen;
  for (const Schema* const& branch : group.branches) {
    for (Shape& shape : Apply(shapes, *branch, purpose)) {
      if (!MayExist(shape)) continue;
      if (group.exclusive) shape.exclusions.push_back({&owner, &group, branch});
      chosen.push_back(std::move(shape));
    }
    if (chosen.size() > kMaxShapes) effort_.Exhaust();
    if (effort_.exhausted()) break;
  }
  workspace_.BlameIfExhausted(owner.path, group.keyword);
  return chosen;
}

// Exclusions come last, when most is known of a shape, so that most of them cost it nothing.
Shapes ShapeFinder::ResolveExclusions(Shapes shapes, std::optional<Place>& last_emptied) {
  Shapes resolved;
  std::ranges::reverse(shapes);
  while (!shapes.empty() && !effort_.exhausted()) {
    Shape shape = std::move(shapes.back());
    shapes.pop_back();
    // Candidates are each validated, which needs no exclusions.
    if (shape.exclusions.empty() || shape.Candidates()) {
      resolved.push_back(std::move(shape));
      continue;
    }
    const Shape::Exclusion exclusion = shape.exclusions.back();
    shape.exclusions.pop_back();
    const bool has_format = shape.type == kString && std::ranges::any_of(shape.parts, HasFormat);
    Shapes rest = exclusion.group == nullptr
                      ? Subtract(shape, *exclusion.owner->negated)
                      : SubtractAll(std::move(shape), exclusion.group->branches, exclusion.chosen);
    if (rest.empty()) last_emptied = PlaceOf(exclusion);
    // The branch may well have valid values, so it is not left out in silence.
    if (rest.empty() && has_format && exclusion.group != nullptr && depth_ == 0)
      workspace_.Refuse(*last_emptied, "cannot be enforced when branches differ only in `format`");
    std::ranges::reverse(rest);
    Append(std::move(rest), shapes);
    if (shapes.size() + resolved.size() > kMaxShapes) effort_.Exhaust();
    workspace_.BlameIfExhausted(exclusion.owner->path, PlaceOf(exclusion).keyword);
  }
  return resolved;
}

Shapes ShapeFinder::SubtractAll(Shape shape, std::span<const Schema* const> schemas,
                                const Schema* but) {
  Shapes shapes;
  shapes.push_back(std::move(shape));
  for (const Schema* schema : schemas) {
    if (schema == but) continue;
    for (const Shape& each : std::exchange(shapes, {})) Append(Subtract(each, *schema), shapes);
  }
  return shapes;
}

// Shapes inside `shape` whose values all fail `schema`.
Shapes ShapeFinder::Subtract(const Shape& shape, const Schema& schema) {
  const Shapes both = Apply({shape}, schema, Purpose::kProve);
  if (effort_.exhausted()) return {};
  if (std::ranges::none_of(both, [&](const Shape& each) { return MayExist(each); })) return {shape};
  if (std::ranges::count(shape.parts, &schema) > 0) return {};

  // A property that the shape does not speak of is the least loss.
  if (const std::string* name = FindUnmentionedRequirement(shape, schema)) {
    Schema& absent = workspace_.NewSchema(schema.path);
    absent.AddProperty(*name, workspace_.never());
    return Apply({shape}, absent, Purpose::kWrite);
  }
  return EachWayToFail(shape, schema);
}

Shapes ShapeFinder::EachWayToFail(const Shape& shape, const Schema& schema) {
  Shapes ways;
  Shapes with_new_names;  // A last resort, as they write a property only for it to be wrong.
  for (const Schema* violation : Violations(shape, schema, workspace_)) {
    for (Shape& way : Apply({shape}, *violation, Purpose::kWrite)) {
      if (!MayExist(way)) continue;
      if (violation->required.empty()) {
        ways.push_back(std::move(way));
      } else if (const std::string& name = violation->required[0];
                 CanBeWritten(way.Property(name, Purpose::kWrite, workspace_))) {
        (shape.Mentions(name) ? ways : with_new_names).push_back(std::move(way));
      }
    }
  }
  for (const Schema* part : schema.all_of) Append(Subtract(shape, *part), ways);
  for (const Union& group : schema.unions)
    Append(SubtractAll(shape, group.branches, nullptr), ways);
  if (schema.negated != nullptr) Append(Apply({shape}, *schema.negated, Purpose::kWrite), ways);
  return ways.empty() ? with_new_names : ways;
}

const std::string* ShapeFinder::FindUnmentionedRequirement(const Shape& shape,
                                                           const Schema& schema) {
  if (shape.type != kObject || !effort_.Spend(1 + schema.required.size() * shape.parts.size()))
    return nullptr;
  for (const std::string& name : schema.required) {
    if (!shape.Mentions(name)) return &name;
  }
  for (const Schema* part : schema.all_of) {
    if (const std::string* name = FindUnmentionedRequirement(shape, *part)) return name;
  }
  return nullptr;
}

bool ShapeFinder::MayExist(const Shape& shape) {
  if (const auto candidates = shape.Candidates()) {
    // Not by the parts' combinations: those include the very exclusions that this is to settle.
    return std::ranges::any_of(*candidates, [&](const Constant& constant) {
      const auto rejects = [&](const Schema* part) {
        return ValidateOwnKeywords(*part, constant, effort_) == Verdict::kNo;
      };
      return (constant.type & shape.type) != 0 && std::ranges::none_of(shape.parts, rejects);
    });
  }
  if (shape.type == kString) return StringMayExist(shape);
  if (shape.type == kArray) {
    const Counts counts = shape.Merged(&Schema::num_items);
    for (int i = 0; i < std::min(counts.min, kMaxItemsInProof); ++i) {
      if (!MayExist(shape.Item(i))) return false;
    }
    return !counts.empty();
  }
  if (shape.type == kObject) {
    for (const Schema* part : shape.parts) {
      for (const std::string& name : part->required) {
        if (!MayExist(shape.Property(name, Purpose::kProve, workspace_))) return false;
      }
    }
    return !shape.Merged(&Schema::num_properties).empty();
  }
  return !shape.Merged(&Schema::interval).empty();
}

bool ShapeFinder::MayExist(const Conjunction& schemas) {
  if (schemas.empty() || depth_ == kMaxProofDepth || !effort_.Spend(kStepsPerShape)) return true;
  // A schema that leads back to itself finds `true` here.
  const auto [entry, is_new] = may_exist_.emplace(schemas, true);
  if (!is_new) return entry->second;
  ++depth_;
  const Shapes shapes = ApplyAll(schemas, kAllTypes, Purpose::kProve);
  entry->second = std::ranges::any_of(shapes, [&](const Shape& shape) { return MayExist(shape); });
  --depth_;
  return entry->second;
}

bool ShapeFinder::StringMayExist(const Shape& shape) {
  std::vector<const Automaton*> patterns;
  for (const Schema* part : shape.parts) {
    if (part->pattern != nullptr) patterns.push_back(&part->pattern->wide);
  }
  if (patterns.size() > 1) {
    Automaton common = *patterns[0];
    for (const Automaton* pattern : std::span(patterns).subspan(1))
      common = common.Intersect(*pattern, effort_);
    if (common.empty()) return false;
  }
  return !shape.Merged(&Schema::length).empty();
}

// Only spares the grammar a hopeless alternative, so a wrong `true` does no harm.
bool ShapeFinder::CanBeWritten(const Conjunction& schemas) {
  if (depth_ >= 2) return true;
  ++depth_;
  const bool found = !Find(schemas).empty();
  --depth_;
  return found;
}

}  // namespace cistern::pieces
