// Which web pages may call the server. Any page that the user opens can make their browser send
// requests to localhost, or to any host on their network.
#pragma once

#include <optional>
#include <string>

#include "scheduler/api/http/request_head.h"
#include "scheduler/api/security.h"
#include "scheduler/dialects/http_error.h"

namespace cistern {

// A 403 if a browser sent the request for a page that is not allowed, and it has no valid key.
std::optional<HttpError> CheckPage(const RequestHead& head, const Security& security);

// Whether a browser is asking if it may send a request.
bool IsPreflight(const RequestHead& head);

// The header lines that let an allowed page read the reply, or that answer its preflight.
std::string CorsHeaders(const RequestHead& head, const AllowedOrigins& origins);

}  // namespace cistern
