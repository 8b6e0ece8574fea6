#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/evaluator.h"

namespace cistern::jinja {
namespace {

using Type = Expr::Type;

void AddKeyword(Budget& budget, Charge& charge, Dict& keywords, const Value& name,
                const Value& argument) {
  if (!name.is(Kind::kString)) Fail("a keyword must be a str, not {}", TypeName(name));
  if (Lookup(budget, keywords, name) != nullptr) {
    Fail("the argument '{}' is given twice", Excerpt(name.as_string()));
  }
  charge.Push(budget, keywords, {name, argument});
}

void AddKeywords(Budget& budget, Charge& charge, Dict& keywords, const Value& dict) {
  if (!dict.is(Kind::kDict)) Fail("'**' needs a dict, not {}", TypeName(dict));
  for (const auto& [name, value] : dict.as_dict())
    AddKeyword(budget, charge, keywords, name, value);
}

}  // namespace

Value Evaluator::Evaluate(const Expr& expr, const Scope& scope) {
  const Nesting nesting = EnterNestedLevel();
  switch (expr.type) {
    case Type::kConstant:
      return expr.value;
    case Type::kName:
      return Variable(expr.value, scope);
    case Type::kList:
    case Type::kTuple:
      return Sequence(expr, scope);
    case Type::kDict:
      return Mapping(expr, scope);
    case Type::kSlice:
      return Slice(expr, scope);
    case Type::kCall:
    case Type::kBuiltin:
      return Invoke(expr, scope);
    case Type::kAttribute:
    case Type::kNot:
    case Type::kSign:
      return Unary(expr, scope);
    case Type::kCompare:
      return Comparison(expr, scope);
    case Type::kConditional:
      return Evaluate(*expr.operands[IsTrue(Evaluate(*expr.operands[1], scope)) ? 0 : 2], scope);
    default:
      return Binary(expr, scope);
  }
}

Value Evaluator::Variable(const Value& name, const Scope& scope) {
  if (const Value* found = scope.Find(name)) return *found;
  if (const Value* found = Lookup(budget_, variables_, name)) return *found;
  if (const NamedBuiltin* function = FindFunction(name.as_string())) {
    return MakeFunction(budget_, *function, {});
  }
  return Undefined(name);
}

Value Evaluator::Sequence(const Expr& expr, const Scope& scope) {
  ListBuilder items(budget_, expr.type == Type::kList ? Kind::kList : Kind::kTuple);
  for (const ExprPtr& item : expr.operands) items.Append(Evaluate(*item, scope));
  return items.Finish();
}

Value Evaluator::Mapping(const Expr& expr, const Scope& scope) {
  Value dict = NewObject<DictObject>(budget_, Kind::kDict);
  for (size_t i = 0; i < expr.operands.size(); i += 2) {
    const Value key = Evaluate(*expr.operands[i], scope);
    Insert(budget_, dict, key, Evaluate(*expr.operands[i + 1], scope));
  }
  return dict;
}

Value Evaluator::Slice(const Expr& expr, const Scope& scope) {
  std::array<Value, 4> parts;
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = Evaluate(*expr.operands[i], scope);
  return GetSlice(budget_, parts[0], parts[1], parts[2], parts[3]);
}

Value Evaluator::Unary(const Expr& expr, const Scope& scope) {
  const Value operand = Evaluate(*expr.operands[0], scope);
  if (expr.type == Type::kAttribute) return GetAttribute(budget_, operand, expr.value);
  if (expr.type == Type::kNot) return !IsTrue(operand);
  if (expr.operators[0] == Operator::kSubtract) return Negate(operand);
  return Calculate(budget_, Operator::kAdd, 0, operand);
}

Value Evaluator::Binary(const Expr& expr, const Scope& scope) {
  Value left = Evaluate(*expr.operands[0], scope);
  const bool is_logical = expr.type == Type::kAnd || expr.type == Type::kOr;
  if (is_logical && IsTrue(left) == (expr.type == Type::kOr)) return left;
  Value right = Evaluate(*expr.operands[1], scope);
  if (is_logical) return right;
  if (expr.type == Type::kItem) return GetItem(budget_, left, right);
  return Calculate(budget_, expr.operators[0], left, right);
}

bool Evaluator::Comparison(const Expr& expr, const Scope& scope) {
  Value left = Evaluate(*expr.operands[0], scope);
  for (size_t i = 0; i < expr.operators.size(); ++i) {
    Value right = Evaluate(*expr.operands[i + 1], scope);
    if (!Compare(budget_, expr.operators[i], left, right)) return false;
    left = std::move(right);
  }
  return true;
}

Value Evaluator::Invoke(const Expr& expr, const Scope& scope, const Macro* caller) {
  const Value subject = Evaluate(*expr.operands[0], scope);
  Charge charge;
  List positional;
  Dict keywords;
  const size_t first_keyword = expr.operands.size() - expr.keywords.size();
  for (size_t i = 1; i < expr.operands.size(); ++i) {
    Value argument = Evaluate(*expr.operands[i], scope);
    if (i < first_keyword) {
      charge.Push(budget_, positional, std::move(argument));
    } else if (const Value& name = expr.keywords[i - first_keyword]; name.is(Kind::kNone)) {
      AddKeywords(budget_, charge, keywords, argument);
    } else {
      AddKeyword(budget_, charge, keywords, name, argument);
    }
  }
  if (caller != nullptr) Store(budget_, charge, keywords, caller->name, MakeMacro(*caller, scope));

  if (expr.type == Type::kBuiltin) {
    return expr.builtin(subject, {budget_, expr.value.as_string(), positional, keywords});
  }
  if (subject.is(Kind::kFunction)) {
    const auto& callee = ValueAccess::Get<FunctionObject>(subject);
    return callee.function(callee.self, {budget_, callee.name, positional, keywords});
  }
  if (subject.is(Kind::kMacro)) {
    const auto& callee = ValueAccess::Get<MacroObject>(subject);
    return CallMacro(callee, {budget_, callee.macro->name.as_string(), positional, keywords});
  }
  if (!subject.is(Kind::kUndefined)) Fail("cannot call {}", TypeName(subject));
  Fail("there is no function or method '{}'", Excerpt(subject.as_string()));
}

}  // namespace cistern::jinja
