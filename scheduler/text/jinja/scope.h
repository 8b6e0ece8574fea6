#pragma once

#include <cstdint>

#include "scheduler/text/jinja/operators.h"

namespace cistern::jinja {

// The variables of a template, a macro call, a block or one iteration of a loop. Scopes live on the
// evaluator's stack. Each points to the scope that encloses it in the template, for looking up
// names, and to the one below it on the stack.
class Scope {
 public:
  // What a render's scopes share.
  struct Stack {
    Budget& budget;
    const Scope* top = nullptr;
    int64_t next_id = 0;
  };

  Scope(Stack& stack, const Scope* parent)
      : stack_(stack), parent_(parent), below_(stack.top), id_(stack.next_id++) {
    stack.top = this;
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { stack_.top = below_; }

  // Null if that scope has ended.
  static const Scope* WithId(const Stack& stack, int64_t id) {
    const Scope* scope = stack.top;
    while (scope != nullptr && scope->id_ != id) scope = scope->below_;
    return scope;
  }

  int64_t id() const { return id_; }

  // Looks here and then in each enclosing scope. Null if none has the name.
  const Value* Find(const Value& name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      if (const Value* found = Lookup(stack_.budget, scope->variables_, name)) return found;
    }
    return nullptr;
  }

  void Set(const Value& name, Value value) {
    Store(stack_.budget, charge_, variables_, name, std::move(value));
  }

 private:
  Stack& stack_;
  const Scope* parent_;
  const Scope* below_;
  int64_t id_;
  Charge charge_;
  Dict variables_;
};

}  // namespace cistern::jinja
