#include "scheduler/text/chat/tool_calls.h"

namespace cistern {
namespace {

using jinja::Dict;
using jinja::Value;
using Kind = Value::Kind;

// The call's inner object, or null if it has none.
const Value* FindFunction(const Value& call) {
  const Value* function = call.is(Kind::kDict) ? jinja::Find(call.as_dict(), "function") : nullptr;
  return function != nullptr && function->is(Kind::kDict) ? function : nullptr;
}

}  // namespace

std::span<const Value> ToolCallsOf(const ChatMessage& message) {
  const Value* calls = jinja::Find(message.other_fields, "tool_calls");
  if (calls == nullptr || !calls->is(Kind::kList)) return {};
  return calls->as_list();
}

const Value* FindFunctionField(const Value& call, std::string_view key) {
  if (const Value* function = FindFunction(call)) return jinja::Find(function->as_dict(), key);
  return call.is(Kind::kDict) ? jinja::Find(call.as_dict(), key) : nullptr;
}

Value WithFunctionField(const Value& call, std::string_view key, const Value& value) {
  Dict copy = call.as_dict();
  if (const Value* function = FindFunction(call)) {
    Dict inner = function->as_dict();
    Replace(inner, key, value);
    Replace(copy, "function", std::move(inner));
  } else {
    Replace(copy, key, value);
  }
  return copy;
}

int64_t CallCopyBytes(const Value& call) {
  constexpr int64_t kObjectBytes = 128;  // A dict without its entries, with the allocator's share.
  if (!call.is(Kind::kDict)) return 0;
  const Value* function = FindFunction(call);
  const size_t entries = call.as_dict().size() + (function ? function->as_dict().size() : 0);
  return 2 * kObjectBytes + static_cast<int64_t>(entries * sizeof(Dict::value_type));
}

void Replace(Dict& dict, std::string_view key, const Value& value) {
  for (auto& [name, old] : dict) {
    if (name.is(Kind::kString) && name.as_string() == key) old = value;
  }
}

void Set(Dict& dict, std::string_view key, const Value& value) {
  if (jinja::Find(dict, key) != nullptr) {
    Replace(dict, key, value);
    return;
  }
  dict.reserve(dict.size() + 1);  // Doubling would take more than callers have counted.
  dict.emplace_back(key, value);
}

}  // namespace cistern
