// For APIs whose requests are lists of objects that each have a `type`.
#pragma once

#include <absl/functional/function_ref.h>

#include <string>
#include <string_view>

#include "scheduler/dialects/fields.h"

namespace cistern {

// Reads some of an object's fields. The caller then refuses the rest.
using ObjectReader = absl::FunctionRef<absl::Status(Fields&)>;

// Reads `parent`'s field `name`, if it is set. Errors go to `parent`.
void ReadObject(Fields& parent, std::string_view name, ObjectReader read);

// Reads each object of `list`, which is `parent`'s field `name`, until one fails. Null is empty.
absl::Status ReadObjects(const Fields& parent, std::string_view name, JsonValue list,
                         ObjectReader read);

// Errors go to `fields`.
std::string TakeRequiredString(Fields& fields, std::string_view name);

// The error for an object whose type is not among those that `supported` lists.
absl::Status UnsupportedType(const Fields& object, std::string_view type,
                             std::string_view supported);

}  // namespace cistern
