#include "scheduler/api/http/response_head.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "scheduler/api/http/request_parser.h"

namespace cistern {

std::string ResponseHead(const Exchange& exchange, const Route* route,
                         std::string_view more_lines) {
  std::string text = fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}", exchange.status,
                                 ReasonPhrase(exchange.status), exchange.content_type, more_lines);
  if (exchange.content_type == kEventStreamType) {
    text += "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n";
  }
  if (exchange.status == 401) text += "WWW-Authenticate: Bearer\r\n";
  if (exchange.status == 405) text += fmt::format("Allow: {}\r\n", route->method);
  if (exchange.status == 415) text += "Accept-Encoding: identity\r\n";
  if (exchange.status == 429) text += "Retry-After: 1\r\n";
  const std::string& id = exchange.request_id;
  if (!id.empty() && std::ranges::all_of(id, absl::ascii_isprint)) {
    text += fmt::format("X-Request-Id: {}\r\n", id);
  }
  return text + "\r\n";
}

}  // namespace cistern
