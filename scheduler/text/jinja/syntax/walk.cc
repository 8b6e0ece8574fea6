#include "scheduler/text/jinja/syntax/walk.h"

namespace cistern::jinja {
namespace {

// The parser's limits on nesting bound the recursion.
class Walker {
 public:
  explicit Walker(absl::FunctionRef<void(const Expr&, Place)> visit) : visit_(visit) {}

  void Walk(const Body& body, Place place) const {
    for (const Statement& statement : body) {
      place.line = statement.line;
      std::visit([&](const auto& node) { this->Walk(node, place); }, statement.node);
    }
  }

 private:
  void Walk(const ExprPtr& expr, Place place) const {
    if (expr == nullptr) return;
    visit_(*expr, place);
    place.conditional = place.conditional || expr->type == Expr::Type::kConditional;
    const bool is_logical = expr->type == Expr::Type::kAnd || expr->type == Expr::Type::kOr;
    for (const ExprPtr& operand : expr->operands) {
      Walk(operand, place);
      place.conditional = place.conditional || is_logical;
    }
  }

  void Walk(const Print& print, Place place) const { Walk(print.value, place); }
  void Walk(const Set& set, Place place) const { Walk(set.value, place); }
  void Walk(Flow /*jump*/, Place /*place*/) const {}

  void Walk(const If& choice, Place /*place*/) const {
    for (const If::Branch& branch : choice.branches) {
      const Place inside{.line = branch.line, .conditional = true};
      Walk(branch.condition, inside);
      Walk(branch.body, inside);
    }
  }

  void Walk(const For& loop, Place place) const {
    Walk(loop.items, place);
    Walk(loop.condition, place);
    Walk(loop.body, place);
    Walk(loop.otherwise, place);
  }

  void Walk(const With& with, Place place) const {
    for (const Set& assignment : with.assignments) Walk(assignment, place);
    Walk(with.body, place);
  }

  void Walk(const Capture& capture, Place place) const {
    Walk(capture.result, place);
    Walk(capture.body, place);
  }

  void Walk(const Macro& macro, Place place) const {
    place.conditional = true;
    for (const Macro::Parameter& parameter : macro.parameters) Walk(parameter.fallback, place);
    Walk(macro.body, place);
  }

  void Walk(const CallBlock& block, Place place) const {
    Walk(block.call, place);
    Walk(block.caller, place);
  }

  absl::FunctionRef<void(const Expr&, Place)> visit_;
};

}  // namespace

void ForEachExpression(const Body& body, absl::FunctionRef<void(const Expr&, Place)> visit) {
  Walker(visit).Walk(body, {});
}

}  // namespace cistern::jinja
