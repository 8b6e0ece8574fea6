// A parsed template. Names are string values, so that a scope can share them.
#pragma once

#include <memory>
#include <string_view>
#include <variant>
#include <vector>

#include "scheduler/text/jinja/objects.h"
#include "scheduler/text/jinja/operators.h"

namespace cistern::jinja {

struct Expr;
using ExprPtr = std::unique_ptr<Expr>;

struct Expr {
  // Each comment lists the operands.
  enum class Type : uint8_t {
    kConstant,
    kName,
    kList,         // The items.
    kTuple,        // The items.
    kDict,         // Keys and values in turn.
    kAttribute,    // The object.
    kItem,         // The object and the key.
    kSlice,        // The object, start, stop and step.
    kCall,         // The function, then the arguments.
    kBuiltin,      // A filter's or a test's subject, then the arguments.
    kNot,          // One.
    kSign,         // One, with kAdd or kSubtract.
    kArithmetic,   // Two.
    kCompare,      // One more than the operators.
    kAnd,          // Two.
    kOr,           // Two.
    kConditional,  // The value, the condition and the alternative.
  };

  Type type = Type::kConstant;
  int height = 1;
  Value value;  // The constant, or the name of the variable, attribute or builtin.
  std::vector<ExprPtr> operands;
  std::vector<Operator> operators;
  List keywords;  // The names of the last arguments. None stands for `**`.
  Builtin builtin = nullptr;
};

struct Statement;
using Body = std::vector<Statement>;

struct Print {
  ExprPtr value;
};

struct If {
  struct Branch {
    int line = 0;
    ExprPtr condition;  // Null for `else`.
    Body body;
  };
  std::vector<Branch> branches;
};

// A target is a name, a tuple of targets, or a namespace's attribute.
struct Set {
  ExprPtr target;
  ExprPtr value;
};

struct For {
  ExprPtr target;
  ExprPtr items;
  ExprPtr condition;  // May be null.
  Body body;
  Body otherwise;
};

struct With {
  std::vector<Set> assignments;
  Body body;
};

// A `set` block or a `filter` block.
struct Capture {
  ExprPtr target;  // Null to print the result.
  Value variable;  // The name under which `result` reads the body's text.
  ExprPtr result;
  Body body;
};

struct Macro {
  struct Parameter {
    Value name;
    ExprPtr fallback;  // May be null.
  };
  Value name;
  std::vector<Parameter> parameters;
  Body body;
};

struct CallBlock {
  ExprPtr call;
  Macro caller;
};

// How a statement ended. kBreak and kContinue also stand for the statements `break` and `continue`.
enum class Flow : uint8_t { kNext, kBreak, kContinue };

struct Statement {
  int line = 0;
  std::variant<Print, If, Set, For, With, Capture, Macro, CallBlock, Flow> node;
};

}  // namespace cistern::jinja
