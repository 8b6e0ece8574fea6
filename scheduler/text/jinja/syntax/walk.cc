#include "scheduler/text/jinja/syntax/walk.h"

namespace cistern::jinja {
namespace {

// The parser's limits on nesting bound the recursion.
class Walker {
 public:
  explicit Walker(absl::FunctionRef<void(const Expr&, Location)> visit) : visit_(visit) {}

  void Walk(const Body& body, Location location) const {
    for (const Statement& statement : body) {
      location.line = statement.line;
      std::visit([&](const auto& node) { this->Walk(node, location); }, statement.node);
    }
  }

 private:
  void Walk(const ExprPtr& expr, Location location) const {
    if (expr == nullptr) return;
    visit_(*expr, location);
    location.conditional = location.conditional || expr->type == Expr::Type::kConditional;
    const bool is_logical = expr->type == Expr::Type::kAnd || expr->type == Expr::Type::kOr;
    for (const ExprPtr& operand : expr->operands) {
      Walk(operand, location);
      location.conditional = location.conditional || is_logical;
    }
  }

  void Walk(const Print& print, Location location) const { Walk(print.value, location); }
  void Walk(const Set& set, Location location) const { Walk(set.value, location); }
  void Walk(Flow /*jump*/, Location /*location*/) const {}

  void Walk(const If& choice, Location /*location*/) const {
    for (const If::Branch& branch : choice.branches) {
      const Location inside{.line = branch.line, .conditional = true};
      Walk(branch.condition, inside);
      Walk(branch.body, inside);
    }
  }

  void Walk(const For& loop, Location location) const {
    Walk(loop.items, location);
    Walk(loop.condition, location);
    Walk(loop.body, location);
    Walk(loop.otherwise, location);
  }

  void Walk(const With& with, Location location) const {
    for (const Set& assignment : with.assignments) Walk(assignment, location);
    Walk(with.body, location);
  }

  void Walk(const Capture& capture, Location location) const {
    Walk(capture.result, location);
    Walk(capture.body, location);
  }

  void Walk(const Macro& macro, Location location) const {
    location.conditional = true;
    for (const Macro::Parameter& parameter : macro.parameters) Walk(parameter.fallback, location);
    Walk(macro.body, location);
  }

  void Walk(const CallBlock& block, Location location) const {
    Walk(block.call, location);
    Walk(block.caller, location);
  }

  absl::FunctionRef<void(const Expr&, Location)> visit_;
};

}  // namespace

void ForEachExpression(const Body& body, absl::FunctionRef<void(const Expr&, Location)> visit) {
  Walker(visit).Walk(body, {});
}

}  // namespace cistern::jinja
