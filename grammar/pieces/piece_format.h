// The one entry to this folder: what a client wrote becomes something that XGrammar enforces.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "common/grammar.h"
#include "common/status.h"

namespace cistern {

// The XGrammar structural tag's `format` for `piece`. Every text that it can finish satisfies the
// piece. If that cannot be promised, the result is a FieldError for `piece.field` that names the
// cause and its place. Never throws, and may be called from several threads at once.
absl::StatusOr<nlohmann::json> PieceFormat(const GrammarPiece& piece);

}  // namespace cistern
