#pragma once

#include <string>
#include <string_view>

#include "scheduler/api/http/routes.h"

namespace cistern {

// A reply's status line and headers, with the blank line after them. `more_lines` are headers that
// the connection chooses. `route` may be null unless the status is 405.
std::string ResponseHead(const Exchange& exchange, const Route* route, std::string_view more_lines);

}  // namespace cistern
