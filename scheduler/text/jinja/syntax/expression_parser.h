#pragma once

#include "scheduler/text/jinja/syntax/ast.h"
#include "scheduler/text/jinja/syntax/token_stream.h"

namespace cistern::jinja {

ExprPtr MakeExpr(Expr::Type type, Value value = {});

// Recursive descent over Jinja's expressions. Every method throws Error.
class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  // Whether to parse `a if b else c`. It is off for the items of a `for`, where `if` starts the
  // loop's condition, and for the condition of an `if` tag.
  enum class InlineIf : uint8_t { kAllowed, kNotAllowed };

  ExprPtr Expression(InlineIf inline_if = InlineIf::kAllowed);
  ExprPtr Tuple(InlineIf inline_if = InlineIf::kAllowed);  // Or one expression with no comma.
  ExprPtr Target();                                        // A name, or a tuple of targets.
  ExprPtr SetTarget();                                     // Also a namespace's attribute.
  ExprPtr Filter(ExprPtr subject);                         // Starts at the filter's name.

 private:
  ExprPtr Or();
  ExprPtr And();
  ExprPtr Not();
  ExprPtr Comparison();
  ExprPtr Arithmetic(int min_precedence);
  ExprPtr Filtered();
  ExprPtr Signed();
  ExprPtr Postfix(ExprPtr subject);
  ExprPtr Subscript(ExprPtr subject);
  ExprPtr Test(ExprPtr subject);
  ExprPtr Primary();
  ExprPtr Name();
  ExprPtr Brackets();
  ExprPtr TargetItem();
  ExprPtr WithArguments(ExprPtr call);

  TokenStream& tokens_;
};

}  // namespace cistern::jinja
