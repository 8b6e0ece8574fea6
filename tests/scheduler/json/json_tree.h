#pragma once

#include <nlohmann/json.hpp>

#include "scheduler/json/reader.h"

namespace cistern {

// All that the reader sees in a value, in a form that can be compared with another parser's.
inline nlohmann::json ToTree(JsonValue value) {
  switch (value.type()) {
    case JsonValue::Type::kNull:
      return nullptr;
    case JsonValue::Type::kBool:
      return value.AsBool();
    case JsonValue::Type::kNumber:
      if (value.AsUnsigned()) return *value.AsUnsigned();
      if (value.AsInt()) return *value.AsInt();
      return value.AsDouble();
    case JsonValue::Type::kString:
      return value.AsString();
    case JsonValue::Type::kArray: {
      nlohmann::json array = nlohmann::json::array();
      for (const JsonValue item : value) array.push_back(ToTree(item));
      return array;
    }
    case JsonValue::Type::kObject:
      break;
  }
  nlohmann::json object = nlohmann::json::object();
  for (JsonValue::Iterator item = value.begin(); item != JsonValue::end(); ++item) {
    object[item.key().AsString()] = ToTree(*item);
  }
  return object;
}

}  // namespace cistern
