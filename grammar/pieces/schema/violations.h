#pragma once

#include "grammar/pieces/schema/shape.h"

namespace cistern::pieces {

// Schemas that each make a value of the shape fail one of `schema`'s own keywords, not counting
// its combinations. Ways that no schema can state, such as not being a multiple, are left out.
std::vector<const Schema*> Violations(const Shape& shape, const Schema& schema,
                                      Workspace& workspace);

}  // namespace cistern::pieces
