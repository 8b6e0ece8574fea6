#include "scheduler/dialects/typed_objects.h"

#include <optional>
#include <utility>

#include "common/field_error.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

absl::Status ReadAndFinish(Fields object, ObjectReader read) {
  object.Update(read(object));
  return object.Finish();
}

}  // namespace

void ReadObject(Fields& parent, std::string_view name, ObjectReader read) {
  const JsonValue object = parent.Take(name);
  if (object.is(Type::kNull)) return;
  parent.Update(ReadAndFinish(parent.Inner(object, parent.PathOf(name)), read));
}

absl::Status ReadObjects(const Fields& parent, std::string_view name, JsonValue list,
                         ObjectReader read) {
  if (list.is(Type::kNull)) return absl::OkStatus();
  const std::string path = parent.PathOf(name);
  if (!list.is(Type::kArray)) return WrongType(list, path, "a list");
  int index = 0;
  for (const JsonValue item : list) {
    RETURN_IF_ERROR(ReadAndFinish(parent.Inner(item, fmt::format("{}[{}]", path, index++)), read));
  }
  return absl::OkStatus();
}

std::string TakeRequiredString(Fields& fields, std::string_view name) {
  std::optional<std::string> text;
  fields.Read(name, text);
  if (!text) fields.Update(FieldError(fields.PathOf(name), "is required"));
  return std::move(text).value_or("");
}

absl::Status UnsupportedType(const Fields& object, std::string_view type,
                             std::string_view supported) {
  return InvalidField(object.PathOf("type"), R"("{}" is not supported here, only {})",
                      type.substr(0, kMaxFieldNameBytes), supported);
}

}  // namespace cistern
