#include "grammar/pieces/schema/violations.h"

#include <algorithm>

#include "grammar/pieces/schema/validation.h"

namespace cistern::pieces {
namespace {

class ViolationList {
 public:
  ViolationList(const Shape& shape, const Schema& schema, Workspace& workspace)
      : shape_(shape), schema_(schema), workspace_(workspace), effort_(workspace.effort()) {
    if (shape.type == kObject) AddForObjects();
    if (shape.type == kArray) AddForArrays();
    if (shape.type == kString) AddForStrings();
    if ((shape.type & kNumber) != 0) AddForNumbers();
  }

  std::vector<const Schema*> Take() { return std::move(violations_); }

 private:
  Schema& Add() {
    if (effort_.exhausted()) return unused_;
    Schema& violation = workspace_.NewSchema(schema_.path);
    violations_.push_back(&violation);
    return violation;
  }

  void AddOutside(Counts Schema::* member) {
    const Counts& counts = schema_.*member;
    if (counts.min > 0) (Add().*member).max = counts.min - 1;
    if (counts.bounded()) (Add().*member).min = counts.max + 1;
  }

  void AddForNumbers() {
    if ((shape_.type & ~schema_.types) != 0) Add().types = shape_.type & ~schema_.types;
    const auto& [lower, upper] = schema_.interval;
    if (lower.value != -HUGE_VALL) Add().interval.upper = {lower.value, !lower.exclusive};
    if (upper.value != HUGE_VALL) Add().interval.lower = {upper.value, !upper.exclusive};
    if (!schema_.constants) return;
    std::vector<long double> ends = {-HUGE_VALL, HUGE_VALL};
    for (const Constant& constant : schema_.constants->values) {
      if ((constant.type & kNumber) != 0) ends.push_back(NumberOf(*constant.value));
    }
    std::ranges::sort(ends);
    for (size_t i = 1; i < ends.size(); ++i)
      Add().interval = {{ends[i - 1], true}, {ends[i], true}};
  }

  void AddForStrings() {
    AddOutside(&Schema::length);
    if (schema_.pattern != nullptr) AddNoneOf(schema_.pattern->wide);
    if (!schema_.constants) return;
    std::vector<std::string> texts;
    for (const Constant& constant : schema_.constants->values) {
      if (constant.type == kString) texts.push_back(TextOf(constant));
    }
    AddNoneOf(Automaton::OneOf(texts, effort_));
  }

  void AddNoneOf(const Automaton& texts) {
    const Automaton others = texts.Complement(effort_);
    Add().pattern = workspace_.Keep({others, others});
  }

  // Of the items that share a schema, only the first is made to fail it.
  void AddForArrays() {
    AddOutside(&Schema::num_items);
    for (size_t i = 0; i <= schema_.prefix_items.size() && effort_.Spend(i); ++i) {
      if (schema_.ItemAt(i) == nullptr) continue;
      Schema& violation = Add();
      violation.num_items.min = i + 1;
      violation.prefix_items.resize(i);
      violation.prefix_items.push_back(workspace_.Not(schema_.ItemAt(i)));
    }
  }

  void AddForObjects() {
    AddOutside(&Schema::num_properties);
    for (const std::string& name : schema_.required) Add().AddProperty(name, workspace_.never());

    std::vector<std::string> names = shape_.Names();
    for (const std::string& name : schema_.names) {
      if (effort_.Spend(names.size()) && !shape_.Mentions(name)) names.push_back(name);
    }
    const Shape alone = {kObject, {&schema_}};
    for (const std::string& name : names) {
      for (const Schema* failed : alone.Property(name, Purpose::kProve, workspace_)) {
        Schema& violation = Add();
        violation.required = {name};
        violation.AddProperty(name, workspace_.Not(failed));
      }
    }
  }

  const Shape& shape_;
  const Schema& schema_;
  Workspace& workspace_;
  Effort& effort_;
  std::vector<const Schema*> violations_;
  Schema unused_;  // Takes what is added once the effort is exhausted.
};

}  // namespace

std::vector<const Schema*> Violations(const Shape& shape, const Schema& schema,
                                      Workspace& workspace) {
  return ViolationList(shape, schema, workspace).Take();
}

}  // namespace cistern::pieces
