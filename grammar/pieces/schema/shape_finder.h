#pragma once

#include <map>

#include "grammar/pieces/schema/shape.h"

namespace cistern::pieces {

// What to write for one value.
struct Alternatives {
  std::vector<const Constant*> constants;
  Shapes shapes;  // With no candidates and no exclusions.

  bool empty() const { return constants.empty() && shapes.empty(); }
};

// Resolves the combinations of a schema (allOf, anyOf, oneOf, not, and those that are read as
// these) for one value. Its items and properties are left to be resolved when they are written.
class ShapeFinder {
 public:
  explicit ShapeFinder(Workspace& workspace) : workspace_(workspace), effort_(workspace.effort()) {}

  // Everything in the result satisfies all of `schemas`. If they name no type but have keywords
  // for some, as `properties` is for objects, only those types are kept.
  Alternatives Find(const Conjunction& schemas, Types types = kAllTypes);

 private:
  Shapes ApplyAll(const Conjunction& schemas, Types types, Purpose purpose);
  Shapes Apply(Shapes shapes, const Schema& schema, Purpose purpose);
  Shapes ApplyUnion(const Shapes& shapes, const Schema& owner, const Union& group, Purpose purpose);

  Shapes ResolveExclusions(Shapes shapes, std::optional<Place>& last_emptied);
  Shapes SubtractAll(Shape shape, std::span<const Schema* const> schemas, const Schema* but);
  Shapes Subtract(const Shape& shape, const Schema& schema);
  Shapes EachWayToFail(const Shape& shape, const Schema& schema);
  const std::string* FindUnmentionedRequirement(const Shape& shape, const Schema& schema);

  // False only if it is proven that there is no such value.
  bool MayExist(const Shape& shape);
  bool MayExist(const Conjunction& schemas);
  bool StringMayExist(const Shape& shape);

  bool CanBeWritten(const Conjunction& schemas);

  Workspace& workspace_;
  Effort& effort_;
  std::map<Conjunction, bool> may_exist_;
  int depth_ = 0;  // Of the items and properties that are being looked into.
};

}  // namespace cistern::pieces
