#include "scheduler/text/jinja/from_json.h"

#include <limits>
#include <nlohmann/json.hpp>

namespace cistern::jinja {
namespace {

using Json = nlohmann::ordered_json;

Value Convert(const Json& json, int depth) {
  if (depth > kMaxValueDepth) return {};  // Its ancestors are too deep with or without it.
  if (json.is_array()) {
    List items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back(Convert(item, depth + 1));
    return items;
  }
  if (json.is_object()) {
    Dict entries;
    entries.reserve(json.size());
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(key, Convert(item, depth + 1));
    }
    return entries;
  }
  if (json.is_string()) return json.get_ref<const std::string&>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    return json.get<double>();
  }
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number_float()) return json.get<double>();
  return {};
}

}  // namespace

Value FromJson(const Json& json) { return Convert(json, 0); }

}  // namespace cistern::jinja
