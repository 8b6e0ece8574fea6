#include "scheduler/dialects/fields.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common/field_error.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

absl::StatusOr<size_t> CountList(JsonValue list, std::string_view field) {
  const size_t count = list.CountItems();
  if (count > kMaxListItems) return InvalidField(field, "has too many items ({})", count);
  return count;
}

template <typename T>
absl::Status ConvertItems(JsonValue list, std::string_view field, std::vector<T>& out) {
  ASSIGN_OR_RETURN(const size_t count, CountList(list, field));
  out.reserve(count);
  for (const JsonValue item : list) RETURN_IF_ERROR(Convert(item, field, out.emplace_back()));
  return absl::OkStatus();
}

bool Equal(JsonValue left, JsonValue right) {
  if (left.type() != right.type()) return false;
  if (left.is(Type::kNumber)) return left.AsDouble() == right.AsDouble();
  if (!left.is(Type::kArray) && !left.is(Type::kObject)) return left.text() == right.text();
  JsonValue::Iterator first = left.begin();
  JsonValue::Iterator second = right.begin();
  for (; first != JsonValue::end() && second != JsonValue::end(); ++first, ++second) {
    if (!Equal(first.key(), second.key()) || !Equal(*first, *second)) return false;
  }
  return first == JsonValue::end() && second == JsonValue::end();
}

bool IsOneOf(JsonValue value, std::initializer_list<std::string_view> texts) {
  return std::ranges::any_of(
      texts, [&](std::string_view text) { return Equal(value, *JsonValue::Parse(text)); });
}

}  // namespace

absl::Status WrongType(JsonValue value, std::string_view field, std::string_view expected) {
  constexpr std::array<std::string_view, 6> kTypeNames = {"null",     "a boolean", "a number",
                                                          "a string", "a list",    "an object"};
  return InvalidField(field, "must be {}, not {}", expected,
                      kTypeNames[static_cast<size_t>(value.type())]);
}

absl::Status Convert(JsonValue value, std::string_view field, bool& out) {
  if (!value.is(Type::kBool)) return WrongType(value, field, "true or false");
  out = value.AsBool();
  return absl::OkStatus();
}

absl::Status Convert(JsonValue value, std::string_view field, int64_t& out) {
  if (!value.is(Type::kNumber)) return WrongType(value, field, "an integer");
  if (const std::optional<int64_t> integer = value.AsInt()) {
    out = *integer;
    return absl::OkStatus();
  }
  // Some languages write every number with a fraction. Those under 2^53 are exact.
  const double number = value.AsDouble();
  if (number != std::floor(number)) return FieldError(field, "must be an integer");
  if (std::abs(number) >= 0x1p53) return FieldError(field, "is out of range");
  out = static_cast<int64_t>(number);
  return absl::OkStatus();
}

absl::Status Convert(JsonValue value, std::string_view field, uint64_t& out) {
  int64_t integer = 0;
  if (!value.AsUnsigned()) RETURN_IF_ERROR(Convert(value, field, integer));
  out = value.AsUnsigned().value_or(static_cast<uint64_t>(integer));
  return absl::OkStatus();
}

absl::Status Convert(JsonValue value, std::string_view field, double& out) {
  if (!value.is(Type::kNumber)) return WrongType(value, field, "a number");
  out = value.AsDouble();
  return absl::OkStatus();
}

absl::Status Convert(JsonValue value, std::string_view field, std::string& out) {
  if (!value.is(Type::kString)) return WrongType(value, field, "a string");
  out = value.AsString();
  return absl::OkStatus();
}

absl::Status Convert(JsonValue value, std::string_view field, std::vector<int64_t>& out) {
  if (!value.is(Type::kArray)) return WrongType(value, field, "a list of integers");
  return ConvertItems(value, field, out);
}

absl::Status Convert(JsonValue value, std::string_view field, std::vector<std::string>& out) {
  if (value.is(Type::kString)) return Convert(value, field, out.emplace_back());
  if (!value.is(Type::kArray)) return WrongType(value, field, "a string or a list of strings");
  return ConvertItems(value, field, out);
}

absl::Status Convert(JsonValue value, std::string_view field,
                     std::vector<std::pair<int64_t, double>>& out) {
  if (!value.is(Type::kObject)) return WrongType(value, field, "an object");
  ASSIGN_OR_RETURN(const size_t count, CountList(value, field));
  out.reserve(count);
  for (JsonValue::Iterator item = value.begin(); item != JsonValue::end(); ++item) {
    auto& [token, number] = out.emplace_back();
    if (!absl::SimpleAtoi(item.key().AsString(), &token)) {
      return FieldError(field, "each key must be a token id");
    }
    RETURN_IF_ERROR(Convert(*item, field, number));
  }
  return absl::OkStatus();
}

Fields::Fields(JsonValue object, std::string path, bool ignore_unknown)
    : path_(std::move(path)), ignore_unknown_(ignore_unknown) {
  const std::string_view name = path_.empty() ? std::string_view("body") : path_;
  if (!object.is(Type::kObject)) {
    status_ = WrongType(object, name, "an object");
    return;
  }
  size_t count = 0;
  for (JsonValue::Iterator item = object.begin(); item != JsonValue::end(); ++item) {
    if (++count > kMaxFields) {
      status_ = InvalidField(name, "has more than {} fields", kMaxFields);
      return;
    }
    if (item.key().text().size() > kMaxFieldNameBytes) {
      status_ = FieldError(name, "has a field whose name is too long");
      return;
    }
    std::string key = item.key().AsString();
    Take(key);
    fields_.emplace_back(std::move(key), *item);
  }
}

JsonValue Fields::Take(std::string_view name) {
  for (auto& [key, value] : fields_) {
    if (key == name && !value.is(Type::kNull)) return std::exchange(value, {});
  }
  return {};
}

void Fields::Ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) Take(name);
}

void Fields::Refuse(std::initializer_list<std::string_view> names,
                    std::initializer_list<std::string_view> neutral) {
  for (const std::string_view name : names) {
    const JsonValue value = Take(name);
    if (value.is(Type::kNull) || IsOneOf(value, neutral)) continue;
    Update(InvalidField(PathOf(name), "is not supported, except as {}", *neutral.begin()));
  }
}

bool Fields::AllowNeutral(std::initializer_list<std::string_view> names,
                          std::initializer_list<std::string_view> neutral) {
  bool taken = false;
  for (auto& [key, value] : fields_) {
    if (value.is(Type::kNull) || std::ranges::count(names, key) == 0) continue;
    if (!IsOneOf(value, neutral)) continue;
    value = {};
    taken = true;
  }
  return taken;
}

std::vector<std::pair<std::string, JsonValue>> Fields::TakeRest() {
  std::erase_if(fields_, [](const auto& field) { return field.second.is(Type::kNull); });
  return std::exchange(fields_, {});
}

std::string Fields::PathOf(std::string_view name) const {
  return path_.empty() ? std::string(name) : fmt::format("{}.{}", path_, name);
}

absl::Status Fields::Finish() {
  if (const auto rest = TakeRest(); !rest.empty() && !ignore_unknown_) {
    Update(FieldError(PathOf(rest.front().first),
                      "is not supported. Leave it out, or start the server with "
                      "--ignore-unknown-fields"));
  }
  return status_;
}

}  // namespace cistern
