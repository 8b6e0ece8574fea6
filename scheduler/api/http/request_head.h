#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace cistern {

// The headers that say who sent a request. They are dropped once it has been admitted or refused.
struct SenderHeaders {
  // Sec-Fetch-Site, which browsers send to localhost and over HTTPS.
  enum class Site : uint8_t { kUnknown, kTypedByUser, kSameOrigin, kOtherOrigin };

  std::string authorization;
  std::string api_key;  // X-Api-Key.
  std::string host;
  std::string origin;
  std::string requested_headers;  // Of a CORS preflight.
  Site site = Site::kUnknown;
  bool asks_for_method = false;  // As a CORS preflight does.
  bool opens_document = false;   // In a tab or a window, by Sec-Fetch-Dest.
  bool has_browser_header = false;
  // Sec-Fetch-Mode, or Brotli in Accept-Encoding. No page can set either, and a browser sends them
  // only along with Sec-Fetch-Site.
  bool has_secure_context_header = false;
  bool has_proxy_header = false;
};

// What is kept of a request's line and headers. Strings are cut to what could be valid.
struct RequestHead {
  // Keeps what it needs of a header. `name` is in lower case.
  void Note(std::string_view name, std::string_view value);

  std::string method;
  std::string path;  // Without the query.
  std::string request_id;
  SenderHeaders sender;
  bool is_http_1_1 = true;
  bool keep_alive = false;
  bool expects_continue = false;
  bool encoded = false;  // Compressed, by Content-Encoding or Transfer-Encoding.
  bool chunked = false;
  bool from_go_sdk = false;  // OpenAI's.
  uint64_t content_bytes = 0;
};

}  // namespace cistern
