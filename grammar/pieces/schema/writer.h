#pragma once

#include <string>

#include "common/grammar.h"
#include "grammar/pieces/schema/workspace.h"

namespace cistern::pieces {

// The EBNF for values of `schema`, in the piece's style. It is of no use if the workspace then has
// a refusal.
std::string WriteSchema(const Schema& schema, const GrammarPiece& piece, Workspace& workspace);

}  // namespace cistern::pieces
