#pragma once

#include <optional>

#include "scheduler/api/http/request_head.h"
#include "scheduler/api/http/routes.h"
#include "scheduler/api/socket.h"

namespace cistern {

// Decides all that can be decided before any of the body is read, and sets the exchange's key.
// `route` is null if there is none for the path.
std::optional<HttpError> Admit(const RequestHead& head, const Route* route, const Socket& socket,
                               Exchange& exchange);

}  // namespace cistern
