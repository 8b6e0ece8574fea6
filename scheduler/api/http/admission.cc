#include "scheduler/api/http/admission.h"

#include "common/field_error.h"
#include "scheduler/api/http/request_parser.h"
#include "scheduler/api/http/web_pages.h"

namespace cistern {
namespace {

Caller CallerOf(const RequestHead& head, const Socket& socket, const Security& security) {
  const SenderHeaders& sender = head.sender;
  return {.authorization = sender.authorization,
          .api_key = sender.api_key,
          .host = security.uses_tls() ? std::string_view() : sender.host,
          // Unless it is told otherwise, nginx adds no header and speaks HTTP/1.0.
          .relayed = sender.has_proxy_header || !head.is_http_1_1,
          .from_page = !sender.origin.empty() || sender.site != SenderHeaders::Site::kUnknown,
          .certificate = socket.client_certificate(),
          .connection = &socket.tcp()};
}

// HAProxy's health checks use OPTIONS.
bool TakesMethod(const Route& route, std::string_view method) {
  return method == route.method || (method == "HEAD" && route.method == "GET") ||
         (method == "OPTIONS" && route.kind == Route::Kind::kProbe);
}

HttpError NoSuchRoute(const std::string& path) {
  if (path.starts_with("/v1/v1/")) {
    return {404, "no such route: this client adds /v1 itself, so take it off the base URL"};
  }
  if (FindRoute("/v1" + path) == nullptr) return {404, "no such route"};
  return {404, "no such route: the client's base URL must end in /v1"};
}

}  // namespace

std::optional<HttpError> Admit(const RequestHead& head, const Route* route, const Socket& socket,
                               Exchange& exchange) {
  const RouteContext& context = exchange.context;
  const Security& security = context.security;
  if (std::optional<HttpError> refusal = CheckPage(head, security)) return refusal;
  if (route == nullptr) return NoSuchRoute(exchange.path);
  const absl::StatusOr<KeyId> key =
      security.access.Check(route->privilege(), CallerOf(head, socket, security));
  if (!key.ok()) return ToHttpError(key.status());
  exchange.key = *key;
  if (!TakesMethod(*route, head.method)) {
    return HttpError{405, fmt::format("{} takes {}", route->path, route->method)};
  }
  if (head.encoded) return HttpError{415, "compressed bodies are not accepted"};
  const uint64_t max_bytes = context.services.limits.max_request_bytes;
  if (head.content_bytes > max_bytes) return BodyTooLarge(max_bytes);
  if (route->takes_body() && context.draining) return ToHttpError(ShuttingDown());
  return std::nullopt;
}

}  // namespace cistern
