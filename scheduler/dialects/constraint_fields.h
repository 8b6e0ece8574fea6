// The fields that say what an answer must look like. Only their types are checked here: a schema is
// passed on as the client wrote it, since the order of its keys is the order of the answer's.
#pragma once

#include <optional>
#include <string_view>

#include "scheduler/dialects/fields.h"
#include "scheduler/text/reply/constraint.h"

namespace cistern {

// In each of these, errors go to `fields`, and it is an error if `constraint` is already set.

void SetConstraint(Fields& fields, Constraint wanted, std::optional<Constraint>& constraint);

// Reads the field `name`, if it is set, as a constraint of this kind. A schema is an object or its
// text, kChoice is a list of strings, and kJsonObject is a flag.
void ReadConstraint(Fields& fields, std::string_view name, Constraint::Kind kind,
                    std::optional<Constraint>& constraint);

// Reads the field `name`, if it is set, as an object whose `type` is "text", "json_object" or
// "json_schema". The `schema` is beside the type, or within `json_schema`.
void ReadResponseFormat(Fields& fields, std::string_view name,
                        std::optional<Constraint>& constraint);

// Reads `response_format`, and the fields that vLLM, SGLang and llama.cpp have for the same end.
void ReadConstraintFields(Fields& fields, std::optional<Constraint>& constraint);

}  // namespace cistern
