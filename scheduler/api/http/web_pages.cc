#include "scheduler/api/http/web_pages.h"

#include "common/utf8.h"

namespace cistern {
namespace {

using Site = SenderHeaders::Site;

// Some libraries, such as Node's fetch, send a browser's headers in a mix that no browser would.
bool IsBrowser(const SenderHeaders& sender) {
  return sender.site != Site::kUnknown ||
         (sender.has_browser_header && !sender.has_secure_context_header);
}

// Whether a stranger could have loaded a page under this name, and then pointed the name at this
// server (DNS rebinding). Under TLS the certificate would not match.
bool MayBeRebound(const std::string& name, const Security& security) {
  return !security.uses_tls() && !IsIpAddress(name) && !IsPrivateName(name) &&
         name != HostNameOf(security.access.host()) && !security.origins.AllowsHost(name);
}

// The server has no pages of its own, so an origin that matches the Host is as foreign as any.
// Browsers name the origin in every request but a GET or a HEAD. In those two they leave it out if
// the request is for a tag such as img, or if the page calls its own origin.
std::optional<std::string> WhyForeign(const RequestHead& head, const Security& security) {
  const SenderHeaders& sender = head.sender;
  if (!sender.origin.empty()) {
    if (security.origins.Allows(sender.origin)) return std::nullopt;
    return fmt::format("the origin {} is not allowed", sender.origin);
  }
  if (sender.site == Site::kTypedByUser || security.origins.allows_any()) return std::nullopt;
  const bool only_reads = head.method == "GET" || head.method == "HEAD";
  if (sender.site == Site::kOtherOrigin) {
    if (only_reads && sender.opens_document) return std::nullopt;  // The user followed a link.
    return "a page on another origin sent this without naming its origin";
  }
  if (only_reads && IsBrowser(sender) && MayBeRebound(HostNameOf(sender.host), security)) {
    return fmt::format("a browser called the server {}, which is in no allowed origin",
                       sender.host);
  }
  return std::nullopt;
}

}  // namespace

std::optional<HttpError> CheckPage(const RequestHead& head, const Security& security) {
  const std::optional<std::string> reason = WhyForeign(head, security);
  const Caller caller{.authorization = head.sender.authorization, .api_key = head.sender.api_key};
  if (!reason || security.access.HasValidKey(caller)) return std::nullopt;
  return HttpError{403,
                   ToValidUtf8(*reason) + ": add it to --allowed-origins, or send a valid key"};
}

bool IsPreflight(const RequestHead& head) {
  return head.method == "OPTIONS" && !head.sender.origin.empty() && head.sender.asks_for_method;
}

std::string CorsHeaders(const RequestHead& head, const AllowedOrigins& origins) {
  const SenderHeaders& sender = head.sender;
  if (sender.origin.empty() || !origins.Allows(sender.origin)) return "";
  // Credentials are a proxy's cookies or a client certificate, which "*" must not lend to any page.
  std::string lines = origins.Names(sender.origin)
                          ? fmt::format(
                                "Access-Control-Allow-Origin: {}\r\n"
                                "Access-Control-Allow-Credentials: true\r\n",
                                sender.origin)
                          : "Access-Control-Allow-Origin: *\r\n";
  lines += "Vary: Origin\r\n";
  if (!IsPreflight(head)) {
    return lines + "Access-Control-Expose-Headers: X-Request-Id, Retry-After\r\n";
  }
  if (!sender.requested_headers.empty()) {
    lines += fmt::format("Access-Control-Allow-Headers: {}\r\n", sender.requested_headers);
  }
  return lines +
         "Access-Control-Allow-Methods: GET, HEAD, POST\r\n"
         "Access-Control-Allow-Private-Network: true\r\n"
         "Access-Control-Max-Age: 600\r\n";
}

}  // namespace cistern
