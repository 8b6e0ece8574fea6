#include "scheduler/text/chat/template_values.h"

#include <absl/container/flat_hash_map.h>

#include <utility>

namespace cistern {

absl::Status TemplateValueReader::Spend(size_t bytes) {
  bytes_left_ -= static_cast<int64_t>(bytes);
  if (bytes_left_ >= 0) return absl::OkStatus();
  return absl::OutOfRangeError(fmt::format(
      "{}: has too many values. In a body of {} bytes they may take {} bytes, at {} for a "
      "message, {} for an item of a list and {} for a field",
      field_, body_bytes_, budget_bytes(), kMessageBytes, kValueBytes, 2 * kValueBytes));
}

absl::StatusOr<jinja::Value> TemplateValueReader::ToValue(JsonValue json) {
  switch (json.type()) {
    case JsonValue::Type::kNull:
      break;
    case JsonValue::Type::kBool:
      return jinja::Value(json.AsBool());
    case JsonValue::Type::kNumber:
      return json.AsInt() ? jinja::Value(*json.AsInt()) : jinja::Value(json.AsDouble());
    case JsonValue::Type::kString:
      return jinja::Value(json.AsString());
    case JsonValue::Type::kArray: {
      ASSIGN_OR_RETURN(jinja::List list, ToList(json));
      return jinja::Value(std::move(list));
    }
    case JsonValue::Type::kObject: {
      ASSIGN_OR_RETURN(jinja::Dict dict, ToDict(json));
      return jinja::Value(std::move(dict));
    }
  }
  return jinja::Value();
}

absl::StatusOr<jinja::List> TemplateValueReader::ToList(JsonValue json) {
  const size_t count = json.CountItems();
  RETURN_IF_ERROR(Spend(count * kValueBytes));
  jinja::List list;
  list.reserve(count);
  for (const JsonValue item : json) {
    ASSIGN_OR_RETURN(list.emplace_back(), ToValue(item));
  }
  return list;
}

absl::StatusOr<jinja::Dict> TemplateValueReader::ToDict(JsonValue json) {
  const size_t count = json.CountItems();
  RETURN_IF_ERROR(Spend(count * 2 * kValueBytes));
  jinja::Dict dict;
  dict.reserve(count);
  absl::flat_hash_map<std::string_view, size_t> index_of;
  index_of.reserve(count);
  for (JsonValue::Iterator item = json.begin(); item != JsonValue::end(); ++item) {
    dict.emplace_back(item.key().AsString(), jinja::Value());
    const auto [entry, is_new] =
        index_of.try_emplace(dict.back().first.as_string(), index_of.size());
    if (!is_new) dict.pop_back();
    ASSIGN_OR_RETURN(dict[entry->second].second, ToValue(*item));
  }
  return dict;
}

}  // namespace cistern
