#pragma once

#include <string_view>

#include "scheduler/json/reader.h"

namespace cistern {

// Null unless `object` is one and has that member.
inline JsonValue MemberOf(JsonValue object, std::string_view name) {
  if (!object.is(JsonValue::Type::kObject)) return {};
  for (JsonValue::Iterator member = object.begin(); member != JsonValue::end(); ++member) {
    if (member.key().AsString() == name) return *member;
  }
  return {};
}

// Empty unless `value` is a string.
inline std::string TextOf(JsonValue value) {
  return value.is(JsonValue::Type::kString) ? value.AsString() : "";
}

}  // namespace cistern
