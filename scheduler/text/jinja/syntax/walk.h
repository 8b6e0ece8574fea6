#pragma once

#include <absl/functional/function_ref.h>

#include "scheduler/text/jinja/syntax/ast.h"

namespace cistern::jinja {

// Where an expression is in its template.
struct Location {
  int line = 0;
  bool conditional = false;  // It is in an `if` or a macro, or after `and` or `or`.
};

// Visits every expression of a parsed template, each before its operands.
void ForEachExpression(const Body& body, absl::FunctionRef<void(const Expr&, Location)> visit);

}  // namespace cistern::jinja
