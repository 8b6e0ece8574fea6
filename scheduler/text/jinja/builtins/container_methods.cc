// As in the sandbox that transformers uses, no method changes its container.
#include <algorithm>

#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/operators.h"

namespace cistern::jinja {
namespace {

Value Copy(const Value& self, const Call& call) {
  call.Bind();
  return self;
}

Value Get(const Value& self, const Call& call) {
  const auto [key, fallback] = call.Bind("key", "default");
  if (const Value* found = Lookup(call.budget, self.as_dict(), key)) return *found;
  return call.positional.size() > 1 ? fallback : Value();
}

Value Items(const Value& self, const Call& call) {
  call.Bind();
  return ItemsOf(call.budget, self.as_dict(), Kind::kList);
}

Value Keys(const Value& self, const Call& call) {
  call.Bind();
  return Iterate(call.budget, self);
}

Value Values(const Value& self, const Call& call) {
  call.Bind();
  ListBuilder values(call.budget);
  values.Reserve(self.as_dict().size());
  for (const auto& [key, value] : self.as_dict()) values.Append(value);
  return values.Finish();
}

Value Count(const Value& self, const Call& call) {
  const auto [wanted] = call.Bind("value");
  int64_t count = 0;
  for (const Value& item : self.as_list()) count += Equal(call.budget, item, wanted) ? 1 : 0;
  return count;
}

Value Index(const Value& self, const Call& call) {
  const auto [wanted] = call.Bind("value");
  for (size_t i = 0; i < self.as_list().size(); ++i) {
    if (Equal(call.budget, self.as_list()[i], wanted)) return i;
  }
  Fail("'index' did not find the value");
}

Value Cycle(const Value& self, const Call& call) {
  if (call.positional.empty()) Fail("'cycle' needs an argument");
  return call.positional[ValueAccess::Get<LoopObject>(self).index % call.positional.size()];
}

constexpr NamedBuiltin kDictMethods[] = {
    {"copy", Copy}, {"get", Get}, {"items", Items}, {"keys", Keys}, {"values", Values}};
constexpr NamedBuiltin kListMethods[] = {{"copy", Copy}, {"count", Count}, {"index", Index}};
constexpr NamedBuiltin kLoopMethods[] = {{"cycle", Cycle}};

}  // namespace

std::span<const NamedBuiltin> ContainerMethods(Kind kind) {
  if (kind == Kind::kDict) return kDictMethods;
  if (kind == Kind::kList || kind == Kind::kTuple) return kListMethods;
  if (kind == Kind::kLoop) return kLoopMethods;
  return {};
}

}  // namespace cistern::jinja
