#include "scheduler/text/jinja/syntax/expression_parser.h"

#include <algorithm>
#include <optional>

#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/text.h"

namespace cistern::jinja {
namespace {

using Type = Expr::Type;

// A chain such as `a + b + c` is parsed by a loop, but evaluated and destroyed by recursion.
constexpr int kMaxHeight = 128;

struct Spelling {
  std::string_view text;
  Operator op;
  int precedence = 0;
};

constexpr Spelling kArithmetic[] = {
    {"+", Operator::kAdd, 1},      {"-", Operator::kSubtract, 1}, {"~", Operator::kJoin, 2},
    {"*", Operator::kMultiply, 3}, {"/", Operator::kDivide, 3},   {"//", Operator::kFloorDivide, 3},
    {"%", Operator::kModulo, 3},   {"**", Operator::kPower, 4},
};

constexpr Spelling kComparisons[] = {
    {"==", Operator::kEqual},       {"!=", Operator::kNotEqual}, {"<", Operator::kLess},
    {"<=", Operator::kLessOrEqual}, {">", Operator::kGreater},   {">=", Operator::kGreaterOrEqual},
    {"in", Operator::kIn},
};

void AddOperand(Expr& parent, ExprPtr operand) {
  parent.height = std::max(parent.height, operand->height + 1);
  if (parent.height > kMaxHeight) Fail("an expression chains over {} operations", kMaxHeight);
  parent.operands.push_back(std::move(operand));
}

template <typename... Operands>
ExprPtr Combine(Type type, Operands... operands) {
  ExprPtr expr = MakeExpr(type);
  (AddOperand(*expr, std::move(operands)), ...);
  return expr;
}

ExprPtr Apply(std::string_view name, Builtin function, ExprPtr subject) {
  ExprPtr expr = Combine(Type::kBuiltin, std::move(subject));
  expr->value = name;
  expr->builtin = function;
  return expr;
}

std::optional<Operator> AcceptComparison(TokenStream& tokens) {
  for (const Spelling& spelling : kComparisons) {
    if (tokens.Accept(spelling.text)) return spelling.op;
  }
  if (!tokens.At("not") || !tokens.At("in", 1)) return std::nullopt;
  tokens.Take();
  tokens.Take();
  return Operator::kNotIn;
}

// Whether what follows a test's name is its argument, as in `n is divisibleby 3`.
bool AtBareArgument(const TokenStream& tokens) {
  if (tokens.At(Token::Type::kName)) {
    return !tokens.At("else") && !tokens.At("or") && !tokens.At("and");
  }
  return tokens.At(Token::Type::kString) || tokens.At(Token::Type::kNumber) || tokens.At("[") ||
         tokens.At("{");
}

}  // namespace

ExprPtr MakeExpr(Type type, Value value) {
  auto expr = std::make_unique<Expr>();
  expr->type = type;
  expr->value = std::move(value);
  return expr;
}

ExprPtr ExpressionParser::Expression(InlineIf inline_if) {
  const Nesting nesting = tokens_.Nest();
  ExprPtr expr = Or();
  while (inline_if == InlineIf::kAllowed && tokens_.Accept("if")) {
    ExprPtr condition = Or();
    ExprPtr other = tokens_.Accept("else") ? Expression() : MakeExpr(Type::kConstant, Undefined());
    expr = Combine(Type::kConditional, std::move(expr), std::move(condition), std::move(other));
  }
  return expr;
}

ExprPtr ExpressionParser::Tuple(InlineIf inline_if) {
  ExprPtr first = Expression(inline_if);
  if (!tokens_.At(",")) return first;
  ExprPtr tuple = Combine(Type::kTuple, std::move(first));
  while (tokens_.Accept(",") && !tokens_.At(Token::Type::kDelimiter) && !tokens_.At(")")) {
    AddOperand(*tuple, Expression(inline_if));
  }
  return tuple;
}

ExprPtr ExpressionParser::Target() {
  const Nesting nesting = tokens_.Nest();
  ExprPtr first = TargetItem();
  if (!tokens_.At(",")) return first;
  ExprPtr tuple = Combine(Type::kTuple, std::move(first));
  while (tokens_.Accept(",") && !tokens_.At(")")) AddOperand(*tuple, TargetItem());
  return tuple;
}

ExprPtr ExpressionParser::TargetItem() {
  if (tokens_.Accept("(")) {
    ExprPtr inner = Target();
    tokens_.Expect(")");
    return inner;
  }
  ExprPtr name = Name();
  if (name->type != Type::kName) Fail("cannot assign to a constant");
  return name;
}

ExprPtr ExpressionParser::SetTarget() {
  if (!tokens_.At(".", 1)) return Target();
  ExprPtr attribute = Combine(Type::kAttribute, Name());
  tokens_.Take();
  attribute->value = Authored(tokens_.ExpectName());
  return attribute;
}

ExprPtr ExpressionParser::Or() {
  ExprPtr expr = And();
  while (tokens_.Accept("or")) expr = Combine(Type::kOr, std::move(expr), And());
  return expr;
}

ExprPtr ExpressionParser::And() {
  ExprPtr expr = Not();
  while (tokens_.Accept("and")) expr = Combine(Type::kAnd, std::move(expr), Not());
  return expr;
}

ExprPtr ExpressionParser::Not() {
  if (!tokens_.Accept("not")) return Comparison();
  const Nesting nesting = tokens_.Nest();
  return Combine(Type::kNot, Not());
}

ExprPtr ExpressionParser::Comparison() {
  ExprPtr first = Arithmetic(1);
  std::optional<Operator> op = AcceptComparison(tokens_);
  if (!op) return first;
  ExprPtr chain = Combine(Type::kCompare, std::move(first));
  for (; op; op = AcceptComparison(tokens_)) {
    chain->operators.push_back(*op);
    AddOperand(*chain, Arithmetic(1));
  }
  return chain;
}

// All of these group to the left in Jinja, even `**`.
ExprPtr ExpressionParser::Arithmetic(int min_precedence) {
  ExprPtr expr = Filtered();
  while (true) {
    const auto* found = std::ranges::find_if(
        kArithmetic, [this](const Spelling& spelling) { return tokens_.At(spelling.text); });
    if (found == std::end(kArithmetic) || found->precedence < min_precedence) return expr;
    tokens_.Take();
    expr = Combine(Type::kArithmetic, std::move(expr), Arithmetic(found->precedence + 1));
    expr->operators.push_back(found->op);
  }
}

ExprPtr ExpressionParser::Filtered() {
  ExprPtr expr = Signed();
  while (true) {
    if (tokens_.Accept("|")) {
      expr = Filter(std::move(expr));
    } else if (tokens_.Accept("is")) {
      expr = Test(std::move(expr));
    } else {
      return expr;
    }
  }
}

ExprPtr ExpressionParser::Signed() {
  if (!tokens_.At("-") && !tokens_.At("+")) return Postfix(Primary());
  const Nesting nesting = tokens_.Nest();
  const Operator sign = tokens_.Take().text == "-" ? Operator::kSubtract : Operator::kAdd;
  ExprPtr expr = Combine(Type::kSign, Signed());
  expr->operators.push_back(sign);
  return expr;
}

ExprPtr ExpressionParser::Postfix(ExprPtr subject) {
  while (true) {
    if (tokens_.At("(")) {
      subject = WithArguments(Combine(Type::kCall, std::move(subject)));
    } else if (tokens_.Accept("[")) {
      subject = Subscript(std::move(subject));
      tokens_.Expect("]");
    } else if (!tokens_.Accept(".")) {
      return subject;
    } else if (tokens_.At(Token::Type::kNumber)) {
      subject = Combine(Type::kItem, std::move(subject), Primary());
    } else {
      subject = Combine(Type::kAttribute, std::move(subject));
      subject->value = tokens_.ExpectName();
    }
  }
}

ExprPtr ExpressionParser::Subscript(ExprPtr subject) {
  const auto bound = [this] {
    return tokens_.At(":") || tokens_.At("]") ? MakeExpr(Type::kConstant) : Expression();
  };
  ExprPtr start = tokens_.At(":") ? MakeExpr(Type::kConstant) : Expression();
  if (!tokens_.Accept(":")) return Combine(Type::kItem, std::move(subject), std::move(start));
  ExprPtr slice = Combine(Type::kSlice, std::move(subject), std::move(start), bound());
  AddOperand(*slice, tokens_.Accept(":") ? bound() : MakeExpr(Type::kConstant));
  return slice;
}

ExprPtr ExpressionParser::Filter(ExprPtr subject) {
  const std::string& name = tokens_.ExpectName();
  const NamedBuiltin* filter = FindFilter(name);
  return WithArguments(
      Apply(name, filter != nullptr ? filter->function : UnknownFilter, std::move(subject)));
}

ExprPtr ExpressionParser::Test(ExprPtr subject) {
  const bool negated = tokens_.Accept("not");
  const std::string& name = tokens_.ExpectName();
  const NamedBuiltin* found = FindTest(name);
  ExprPtr test = Apply(name, found != nullptr ? found->function : UnknownTest, std::move(subject));
  if (AtBareArgument(tokens_)) {
    AddOperand(*test, Postfix(Primary()));
  } else {
    test = WithArguments(std::move(test));
  }
  return negated ? Combine(Type::kNot, std::move(test)) : std::move(test);
}

ExprPtr ExpressionParser::WithArguments(ExprPtr call) {
  if (!tokens_.Accept("(")) return call;
  while (!tokens_.At(")")) {
    if (tokens_.Accept("*")) Fail("unsupported syntax: unpacking arguments with '*'");
    if (tokens_.Accept("**")) {
      call->keywords.emplace_back();
    } else if (tokens_.At("=", 1)) {
      call->keywords.push_back(Authored(tokens_.ExpectName()));
      tokens_.Take();
    } else if (!call->keywords.empty()) {
      tokens_.FailExpecting("a keyword argument");
    }
    AddOperand(*call, Expression());
    if (!tokens_.Accept(",")) break;
  }
  tokens_.Expect(")");
  return call;
}

ExprPtr ExpressionParser::Primary() {
  if (tokens_.At(Token::Type::kName)) return Name();
  if (tokens_.At(Token::Type::kNumber)) return MakeExpr(Type::kConstant, tokens_.Take().number);
  if (!tokens_.At(Token::Type::kString)) return Brackets();
  std::string text;
  while (tokens_.At(Token::Type::kString)) text += tokens_.Take().text;
  return MakeExpr(Type::kConstant, Authored(std::move(text)));
}

ExprPtr ExpressionParser::Name() {
  const std::string& name = tokens_.ExpectName();
  if (name == "true" || name == "True") return MakeExpr(Type::kConstant, true);
  if (name == "false" || name == "False") return MakeExpr(Type::kConstant, false);
  if (name == "none" || name == "None") return MakeExpr(Type::kConstant);
  return MakeExpr(Type::kName, name);
}

ExprPtr ExpressionParser::Brackets() {
  if (tokens_.Accept("(")) {
    ExprPtr inner = tokens_.At(")") ? MakeExpr(Type::kTuple) : Tuple();
    tokens_.Expect(")");
    return inner;
  }
  const bool is_dict = tokens_.Accept("{");
  if (!is_dict && !tokens_.Accept("[")) tokens_.FailExpecting("an expression");
  const std::string_view closing = is_dict ? "}" : "]";
  ExprPtr literal = MakeExpr(is_dict ? Type::kDict : Type::kList);
  while (!tokens_.At(closing)) {
    AddOperand(*literal, Expression());
    if (is_dict) {
      tokens_.Expect(":");
      AddOperand(*literal, Expression());
    }
    if (!tokens_.Accept(",")) break;
  }
  tokens_.Expect(closing);
  return literal;
}

}  // namespace cistern::jinja
