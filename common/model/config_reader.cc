#include "common/model/config_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "common/model/formats/stored_tensor.h"

namespace cistern {
namespace {

using Json = nlohmann::json;

// The value as it would be written, on one short line.
std::string Show(const Json& value) {
  constexpr size_t kMaxLength = 60;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

bool IsPositiveFloat(const Json& value) {
  using Float = std::numeric_limits<float>;
  return value.is_number() && value.get<double>() >= Float::min() &&
         value.get<double>() <= Float::max();
}

bool IsListOfTexts(const Json& list) {
  return list.is_array() &&
         std::ranges::all_of(list.get_ref<const Json::array_t&>(), &Json::is_string);
}

}  // namespace

bool ConfigReader::Has(std::string_view field) const {
  const Json* value = Find(field);
  return value != nullptr && !(value->is_object() && value->empty());
}

bool ConfigReader::IsNull(std::string_view field) const {
  return object_ != nullptr && object_->contains(field) && Find(field) == nullptr;
}

bool ConfigReader::IsSet(std::string_view field) const {
  const Json* value = Find(field);
  if (value == nullptr) return false;
  if (value->is_number()) return value->get<double>() != 0 && value->get<double>() != 1;
  return value->is_boolean() ? value->get<bool>() : !value->empty();
}

bool ConfigReader::IsText(std::string_view field) const {
  const Json* value = Find(field);
  return value != nullptr && value->is_string();
}

std::vector<std::string> ConfigReader::Fields() const {
  std::vector<std::string> fields;
  if (object_ == nullptr) return fields;
  for (const auto& [field, value] : object_->get_ref<const Json::object_t&>())
    fields.push_back(field);
  return fields;
}

int ConfigReader::Size(std::string_view field, int max, std::optional<int> fallback) const {
  const Json* value = Find(field);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && value->is_number_integer()) {
    const auto size = value->get<int64_t>();
    if (size >= 1 && size <= max) return static_cast<int>(size);
  }
  RefuseValue(field, fmt::format("an integer from 1 to {}", max));
  return 1;
}

std::vector<int> ConfigReader::Sizes(std::string_view field, int count, int max) const {
  const auto is_size = [max](const Json& value) {
    return value.is_number_integer() && value.get<int64_t>() >= 1 && value.get<int64_t>() <= max;
  };
  const Json* list = Find(field);
  if (list != nullptr && list->is_array() && std::ssize(*list) == count &&
      std::ranges::all_of(list->get_ref<const Json::array_t&>(), is_size)) {
    return list->get<std::vector<int>>();
  }
  RefuseValue(field, fmt::format("a list of {} integers from 1 to {}", count, max));
  std::vector<int> ones(count, 1);
  return ones;
}

int64_t ConfigReader::Integer(std::string_view field, int64_t fallback) const {
  const Json* value = Find(field);
  if (value == nullptr) return fallback;
  if (value->is_number_integer()) return value->get<int64_t>();
  RefuseValue(field, "an integer");
  return fallback;
}

double ConfigReader::PositiveNumber(std::string_view field, std::optional<double> fallback) const {
  const Json* value = Find(field);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && IsPositiveFloat(*value)) return value->get<double>();
  RefuseValue(field, "a positive number that fits 32 bits");
  return 1;
}

std::vector<float> ConfigReader::PositiveNumbers(std::string_view field, int count) const {
  const Json* list = Find(field);
  if (list != nullptr && list->is_array() && std::ssize(*list) == count &&
      std::ranges::all_of(list->get_ref<const Json::array_t&>(), IsPositiveFloat)) {
    return list->get<std::vector<float>>();
  }
  RefuseValue(field, fmt::format("a list of {} positive numbers", count));
  return {};
}

bool ConfigReader::Flag(std::string_view field, bool fallback) const {
  const Json* value = Find(field);
  if (value == nullptr) return fallback;
  if (value->is_boolean()) return value->get<bool>();
  RefuseValue(field, "true or false");
  return fallback;
}

std::string ConfigReader::Text(std::string_view field) const {
  const Json* value = Find(field);
  if (value == nullptr) return "";
  if (value->is_string()) return value->get<std::string>();
  RefuseValue(field, "a string");
  return "";
}

std::vector<std::string> ConfigReader::Texts(std::string_view field) const {
  const Json* list = Find(field);
  if (list == nullptr) return {};
  if (IsListOfTexts(*list)) return list->get<std::vector<std::string>>();
  RefuseValue(field, "a list of strings");
  return {};
}

std::vector<std::string> ConfigReader::NestedTexts(std::string_view field) const {
  const Json* lists = Find(field);
  if (lists == nullptr) return {};
  if (!lists->is_array() ||
      !std::ranges::all_of(lists->get_ref<const Json::array_t&>(), IsListOfTexts)) {
    RefuseValue(field, "a list of lists of strings");
    return {};
  }
  std::vector<std::string> texts;
  for (const Json& list : *lists) {
    for (const Json& text : list) texts.push_back(text.get<std::string>());
  }
  return texts;
}

void ConfigReader::RequireFlag(std::string_view field, bool supported) const {
  if (Flag(field, supported) != supported) {
    Refuse(field, fmt::format("only {} is supported", supported));
  }
}

std::string ConfigReader::OneOf(std::string_view field,
                                const std::vector<std::string_view>& supported) const {
  const Json* value = Find(field);
  if (value != nullptr && CheckSupported(field, *value, supported)) {
    return value->get<std::string>();
  }
  return std::string(supported.front());
}

std::vector<std::string> ConfigReader::EachOneOf(
    std::string_view field, const std::vector<std::string_view>& supported) const {
  const Json* list = Find(field);
  if (list == nullptr) return {};
  if (!list->is_array()) {
    RefuseValue(field, "a list");
    return {};
  }
  for (const Json& value : *list) {
    if (!CheckSupported(field, value, supported)) return {};
  }
  return list->get<std::vector<std::string>>();
}

ConfigReader ConfigReader::Object(std::string_view field) const {
  const Json* value = Find(field);
  if (value != nullptr && !value->is_object()) {
    RefuseValue(field, "an object");
    value = nullptr;
  }
  return {value, fmt::format("{}{}.", prefix_, Printable(std::string(field))), error_};
}

void ConfigReader::Refuse(std::string_view field, std::string_view reason) const {
  error_->Update(Invalid("{}{}: {}", prefix_, Printable(std::string(field)), reason));
}

const Json* ConfigReader::Find(std::string_view field) const {
  if (object_ == nullptr) return nullptr;
  const auto entry = object_->find(field);
  return entry == object_->end() || entry->is_null() ? nullptr : &*entry;
}

void ConfigReader::RefuseValue(std::string_view field, std::string_view expected) const {
  const Json* value = Find(field);
  Refuse(field, fmt::format("expected {}, found {}", expected,
                            value == nullptr ? "nothing" : Show(*value)));
}

bool ConfigReader::CheckSupported(std::string_view field, const Json& value,
                                  const std::vector<std::string_view>& supported) const {
  if (value.is_string() && std::ranges::count(supported, value.get<std::string>()) > 0) return true;
  Refuse(field, fmt::format("{} is not supported (supported: {})", Show(value),
                            fmt::join(supported, ", ")));
  return false;
}

}  // namespace cistern
