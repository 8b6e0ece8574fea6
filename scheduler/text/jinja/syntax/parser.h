#pragma once

#include <vector>

#include "scheduler/text/jinja/syntax/ast.h"
#include "scheduler/text/jinja/syntax/lexer.h"

namespace cistern::jinja {

// Throws Error, and keeps `line` at the line being read.
Body ParseStatements(std::vector<Token> tokens, int& line);

}  // namespace cistern::jinja
