#include <algorithm>

#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/evaluator.h"
#include "scheduler/text/jinja/print.h"

namespace cistern::jinja {

Value Evaluator::Render(const Body& body) {
  Scope scope(scopes_, nullptr);
  return TextOf(body, scope);
}

Value Evaluator::TextOf(const Body& body, Scope& scope) {
  TextBuilder out(budget_);
  Run(body, scope, out);
  return out.Finish();
}

Flow Evaluator::Run(const Body& body, Scope& scope, TextBuilder& out) {
  const Nesting nesting = EnterNestedLevel();
  const int outer_line = line_;
  Flow flow = Flow::kNext;
  for (const Statement& statement : body) {
    line_ = statement.line;
    flow =
        std::visit([&](const auto& node) { return this->Run(node, scope, out); }, statement.node);
    if (flow != Flow::kNext) break;
  }
  line_ = outer_line;
  return flow;
}

Flow Evaluator::Run(const Print& print, Scope& scope, TextBuilder& out) {
  AppendStr(out, Evaluate(*print.value, scope));
  return Flow::kNext;
}

Flow Evaluator::Run(const If& choice, Scope& scope, TextBuilder& out) {
  for (const If::Branch& branch : choice.branches) {
    if (branch.condition != nullptr) {
      line_ = branch.line;
      if (!IsTrue(Evaluate(*branch.condition, scope))) continue;
    }
    return Run(branch.body, scope, out);
  }
  return Flow::kNext;
}

Flow Evaluator::Run(const Set& set, Scope& scope, TextBuilder& /*out*/) {
  Assign(*set.target, Evaluate(*set.value, scope), scope);
  return Flow::kNext;
}

void Evaluator::Assign(const Expr& target, Value value, Scope& scope) {
  const Nesting nesting = EnterNestedLevel();
  if (target.type == Expr::Type::kName) {
    scope.Set(target.value, std::move(value));
  } else if (target.type == Expr::Type::kAttribute) {
    Value object = Evaluate(*target.operands[0], scope);
    if (!object.is(Kind::kNamespace)) Fail("cannot set an attribute of {}", TypeName(object));
    Insert(budget_, object, target.value, std::move(value));
  } else {
    const Value items = Iterate(budget_, value);
    if (items.as_list().size() != target.operands.size()) {
      Fail("cannot unpack {} values into {}", items.as_list().size(), target.operands.size());
    }
    for (size_t i = 0; i < target.operands.size(); ++i) {
      Assign(*target.operands[i], items.as_list()[i], scope);
    }
  }
}

bool Evaluator::MeetsCondition(const For& loop, const Value& item, const Scope& scope) {
  Scope inner(scopes_, &scope);
  Assign(*loop.target, item, inner);
  return IsTrue(Evaluate(*loop.condition, inner));
}

// `loop` cannot be stored in a namespace, so neither it nor `fetch` outlives this call.
Flow Evaluator::Run(const For& loop, Scope& scope, TextBuilder& out) {
  Value variable = NewObject<LoopObject>(budget_, Kind::kLoop);
  auto& state = ValueAccess::Get<LoopObject>(variable);
  state.source = Iterate(budget_, Evaluate(*loop.items, scope));
  ValueAccess::TrackItem(variable, state.source);
  size_t num_tested = 0;
  if (loop.condition != nullptr) {
    state.fetch = [&] {
      while (num_tested < state.source.as_list().size()) {
        const Value& item = state.source.as_list()[num_tested++];
        if (!MeetsCondition(loop, item, scope)) continue;
        state.charge.Push(budget_, state.passed, item);
        return true;
      }
      return false;
    };
  }
  // Jinja runs `else` unless some iteration reached the end of the body.
  bool finished_an_iteration = false;
  for (; state.HasItemAt(state.index); ++state.index) {
    Scope iteration(scopes_, &scope);
    iteration.Set(loop_name_, variable);
    Assign(*loop.target, state.items()[state.index], iteration);
    const Flow flow = Run(loop.body, iteration, out);
    if (flow == Flow::kBreak) break;
    finished_an_iteration = finished_an_iteration || flow == Flow::kNext;
  }
  if (finished_an_iteration) return Flow::kNext;
  Scope otherwise(scopes_, &scope);
  return Run(loop.otherwise, otherwise, out);
}

Flow Evaluator::Run(const With& with, Scope& scope, TextBuilder& out) {
  Scope inner(scopes_, &scope);
  for (const Set& set : with.assignments) Assign(*set.target, Evaluate(*set.value, scope), inner);
  return Run(with.body, inner, out);
}

Flow Evaluator::Run(const Capture& capture, Scope& scope, TextBuilder& out) {
  Scope inner(scopes_, &scope);
  inner.Set(capture.variable, TextOf(capture.body, inner));
  Value result = Evaluate(*capture.result, inner);
  if (capture.target == nullptr) {
    AppendStr(out, result);
  } else {
    Assign(*capture.target, std::move(result), scope);
  }
  return Flow::kNext;
}

Flow Evaluator::Run(const Macro& macro, Scope& scope, TextBuilder& /*out*/) {
  scope.Set(macro.name, MakeMacro(macro, scope));
  return Flow::kNext;
}

Flow Evaluator::Run(const CallBlock& block, Scope& scope, TextBuilder& out) {
  const Nesting nesting = EnterNestedLevel();
  AppendStr(out, Invoke(*block.call, scope, &block.caller));
  return Flow::kNext;
}

Value Evaluator::MakeMacro(const Macro& macro, const Scope& scope) {
  Value value = NewObject<MacroObject>(budget_, Kind::kMacro);
  auto& object = ValueAccess::Get<MacroObject>(value);
  object.macro = &macro;
  object.scope_id = scope.id();
  return value;
}

Value Evaluator::CallMacro(const MacroObject& callee, const Call& call) {
  const auto& parameters = callee.macro->parameters;
  const Scope* defining_scope = Scope::WithId(scopes_, callee.scope_id);
  if (defining_scope == nullptr) Fail("'{}' is called after the block that defined it", call.name);
  if (call.positional.size() > parameters.size()) Fail("too many arguments for '{}'", call.name);

  Scope scope(scopes_, defining_scope);
  size_t num_used = 0;
  if (const Value* caller = Find(call.keywords, "caller")) {
    scope.Set("caller", *caller);
    ++num_used;
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    budget_.Spend(1);
    const auto& [name, fallback] = parameters[i];
    if (i < call.positional.size()) {
      scope.Set(name, call.positional[i]);
    } else if (const Value* given = Lookup(budget_, call.keywords, name)) {
      scope.Set(name, *given);
      ++num_used;
    } else {
      scope.Set(name, fallback == nullptr ? Undefined(name) : Evaluate(*fallback, scope));
    }
  }
  if (num_used < call.keywords.size()) Fail("unexpected keyword argument for '{}'", call.name);
  return TextOf(callee.macro->body, scope);
}

}  // namespace cistern::jinja
