#pragma once

#include <set>

#include "grammar/pieces/schema/document.h"
#include "grammar/pieces/schema/workspace.h"

namespace cistern::pieces {

// Reads the root, and every subschema that it uses, into the workspace. A keyword that is
// malformed or cannot be enforced is refused there. Those in `dropped` are skipped, except that
// a `oneOf` becomes an `anyOf`.
const Schema& ReadSchema(const Document& document, const std::set<Place>& dropped,
                         Workspace& workspace);

}  // namespace cistern::pieces
