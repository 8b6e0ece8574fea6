#pragma once

#include "scheduler/text/jinja/scope.h"
#include "scheduler/text/jinja/syntax/ast.h"
#include "scheduler/text/jinja/text.h"

namespace cistern::jinja {

// One render: walks a parsed template. Every method throws Error.
class Evaluator {
 public:
  // Keeps `line` at the line of the statement being run.
  Evaluator(Budget& budget, const Dict& variables, int& line)
      : budget_(budget), variables_(variables), line_(line), scopes_{budget} {}

  // The output, as a string that counts against the budget.
  Value Render(const Body& body);

 private:
  Nesting EnterNestedLevel();

  // In evaluate_statements.cc.
  Flow Run(const Body& body, Scope& scope, TextBuilder& out);
  Flow Run(const Print& print, Scope& scope, TextBuilder& out);
  Flow Run(const If& choice, Scope& scope, TextBuilder& out);
  Flow Run(const Set& set, Scope& scope, TextBuilder& out);
  Flow Run(const For& loop, Scope& scope, TextBuilder& out);
  Flow Run(const With& with, Scope& scope, TextBuilder& out);
  Flow Run(const Capture& capture, Scope& scope, TextBuilder& out);
  Flow Run(const Macro& macro, Scope& scope, TextBuilder& out);
  Flow Run(const CallBlock& block, Scope& scope, TextBuilder& out);
  static Flow Run(Flow jump, Scope& /*scope*/, TextBuilder& /*out*/) { return jump; }
  Value TextOf(const Body& body, Scope& scope);
  void Assign(const Expr& target, Value value, Scope& scope);
  bool MeetsCondition(const For& loop, const Value& item, const Scope& scope);
  Value MakeMacro(const Macro& macro, const Scope& scope);
  Value CallMacro(const MacroObject& callee, const Call& call);

  // In evaluate_expressions.cc.
  Value Evaluate(const Expr& expr, const Scope& scope);
  Value Variable(const Value& name, const Scope& scope);
  Value Sequence(const Expr& expr, const Scope& scope);
  Value Mapping(const Expr& expr, const Scope& scope);
  Value Slice(const Expr& expr, const Scope& scope);
  Value Unary(const Expr& expr, const Scope& scope);
  Value Binary(const Expr& expr, const Scope& scope);
  bool Comparison(const Expr& expr, const Scope& scope);
  Value Invoke(const Expr& expr, const Scope& scope, const Macro* caller = nullptr);

  Budget& budget_;
  const Dict& variables_;
  int& line_;
  const Value loop_name_ = "loop";
  Scope::Stack scopes_;
  int depth_ = 0;
};

inline Nesting Evaluator::EnterNestedLevel() {
  constexpr int kMaxDepth = 256;  // Counts blocks and expressions together. See kStackBytes.
  budget_.Spend(1);
  return {depth_, kMaxDepth, absl::StatusCode::kOutOfRange};
}

}  // namespace cistern::jinja
