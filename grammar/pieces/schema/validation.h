// Judges given values: those of an `enum` by the keywords around it, and the names of properties.
#pragma once

#include <span>

#include "grammar/pieces/schema/schema.h"

namespace cistern::pieces {

// `value` must outlive the result.
Constant MakeConstant(const Json& value);

// null, true and false.
std::span<const Constant> WordConstants();

Verdict Validate(const Schema& schema, const Constant& constant, Effort& effort);

// Leaves out the schemas that `schema` combines.
Verdict ValidateOwnKeywords(const Schema& schema, const Constant& constant, Effort& effort);

Verdict ValidateName(const Schema& schema, const std::string& name, Effort& effort);

// The text of a string, and the value of a number.
const std::string& TextOf(const Constant& constant);
long double NumberOf(const Json& number);

}  // namespace cistern::pieces
