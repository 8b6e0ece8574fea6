#include "scheduler/api/http/request_head.h"

#include <absl/strings/match.h>

#include "scheduler/api/allowed_origins.h"
#include "scheduler/api/caller.h"
#include "scheduler/api/key_file.h"
#include "scheduler/engine/request/validator.h"

namespace cistern {
namespace {

constexpr size_t kMaxAuthorizationBytes = kMaxKeyBytes + 64;
constexpr size_t kMaxRequestedHeadersBytes = 1024;

bool Is(std::string_view value, const char* word) {
  return absl::EqualsIgnoreCase({value.data(), value.size()}, word);
}

void KeepFirst(std::string& kept, std::string_view value, size_t max_bytes) {
  if (kept.empty()) kept = value.substr(0, max_bytes);
}

SenderHeaders::Site SiteOf(std::string_view value) {
  using enum SenderHeaders::Site;
  if (value == "none") return kTypedByUser;
  return value == "same-origin" ? kSameOrigin : kOtherOrigin;
}

void NoteSender(std::string_view name, std::string_view value, SenderHeaders& sender) {
  if (name == "authorization") {
    KeepFirst(sender.authorization, value, kMaxAuthorizationBytes);
  } else if (name == "x-api-key") {
    KeepFirst(sender.api_key, value, kMaxKeyBytes + 1);
  } else if (name == "host") {
    KeepFirst(sender.host, value, kMaxOriginBytes);
  } else if (name == "origin") {
    KeepFirst(sender.origin, value, kMaxOriginBytes + 1);
  } else if (name == "access-control-request-headers") {
    KeepFirst(sender.requested_headers, value, kMaxRequestedHeadersBytes);
  } else if (name == "access-control-request-method") {
    sender.asks_for_method = true;
  } else if (name == "sec-fetch-site") {
    sender.site = SiteOf(value);
  } else if (name == "sec-fetch-mode") {
    sender.has_secure_context_header = true;
  } else if (name == "accept-encoding") {
    sender.has_secure_context_header |= value.find("br") != std::string_view::npos;
  } else if (name == "sec-fetch-dest") {
    sender.opens_document = value == "document";
  } else if (name == "accept-language") {
    // A page can change this header but not remove it. In some browsers it can replace the next.
    sender.has_browser_header = true;
  } else if (name == "user-agent") {
    sender.has_browser_header |= value.find("Gecko") != std::string_view::npos;
  } else {
    sender.has_proxy_header |= IsProxyHeader(name);
  }
}

}  // namespace

void RequestHead::Note(std::string_view name, std::string_view value) {
  if (name == "expect") {
    expects_continue = is_http_1_1 && Is(value, "100-continue");
  } else if (name == "content-encoding") {
    encoded |= !value.empty() && !Is(value, "identity");
  } else if (name == "transfer-encoding") {
    encoded |= !Is(value, "chunked");
  } else if (name == "x-stainless-lang") {
    from_go_sdk = value == "go";
  } else if (name == "x-request-id") {
    // One byte over the limit is enough for the validator to refuse it.
    request_id = value.substr(0, kMaxLabelBytes + 1);
  } else {
    NoteSender(name, value, sender);
  }
}

}  // namespace cistern
