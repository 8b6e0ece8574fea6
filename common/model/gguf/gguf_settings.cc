#include "common/model/gguf/gguf_settings.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/model/families/fields.h"
#include "common/model/formats/stored_tensor.h"

namespace cistern {

template <typename T>
T GgufSettings::Take(std::string_view name, absl::StatusOr<T> value, T harmless) {
  Skip(name);
  Fail(value.status());
  return std::move(value).value_or(std::move(harmless));
}

bool GgufSettings::IsArray(std::string_view name) const {
  const GgufValue* value = file_.Find(KeyOf(name));
  return value != nullptr && value->is_array;
}

int64_t GgufSettings::Integer(std::string_view name, std::optional<int64_t> fallback) {
  if (!IsArray(name)) return Take<int64_t>(name, file_.Integer(KeyOf(name), fallback), 1);
  const std::vector<int64_t> each = Integers(name);
  if (std::ranges::adjacent_find(each, std::not_equal_to()) != each.end()) {
    Refuse(name, "layers of different shapes are not supported");
  }
  return each.front();
}

double GgufSettings::Number(std::string_view name, std::optional<double> fallback) {
  return Take(name, file_.Number(KeyOf(name), fallback), 1.0);
}

bool GgufSettings::Flag(std::string_view name, bool fallback) {
  return Take(name, file_.Flag(KeyOf(name), fallback), fallback);
}

std::string GgufSettings::Text(std::string_view name, std::string_view fallback) {
  return Take(name, file_.Text(KeyOf(name), fallback), std::string(fallback));
}

std::vector<int64_t> GgufSettings::Integers(std::string_view name) {
  const GgufValue* value = file_.Find(KeyOf(name));
  if (value == nullptr || (value->count >= 1 && value->count <= kMaxLayers)) {
    return Take(name, file_.Integers(KeyOf(name)), {1});
  }
  Refuse(name, fmt::format("has {} elements, but must have 1 to {}", value->count, kMaxLayers));
  return {1};
}

void GgufSettings::Require(std::string_view name, double supported) {
  const double value = Number(name, supported);
  if (value != supported)
    Refuse(name, fmt::format("is {:g}, but only {:g} is supported", value, supported));
}

void GgufSettings::Refuse(std::string_view name, std::string_view reason) {
  Fail(Invalid("{}: {}: {}", file_.path().string(), KeyOf(name), reason));
}

absl::Status GgufSettings::Finish() {
  // The second prefix marks weights that were rotated before they were quantised.
  for (const auto& [key, value] : file_.header().values) {
    if (!(key.starts_with(prefix_) || key.starts_with("prism.")) || asked_.contains(key)) continue;
    if (file_.Number(key).value_or(1) == 0 || !file_.Flag(key).value_or(true)) continue;
    Fail(Invalid("{}: {} is not supported, and leaving it out could change the answers",
                 file_.path().string(), Printable(key)));
  }
  return status_;
}

}  // namespace cistern
