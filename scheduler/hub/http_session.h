#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/hub/hub_options.h"

namespace cistern {

// Escapes text for use as one segment of a URL's path.
std::string PercentEncoded(const std::string& text);

// Receives a successful reply's body in pieces, each with its position in the whole file. The first
// is at zero if the server ignored the range that was asked for. An error ends the transfer.
using BodySink = std::function<absl::Status(int64_t position, std::string_view bytes)>;

// Bytes [begin, end) of a file.
struct HttpRange {
  int64_t begin = 0;
  std::optional<int64_t> end;  // The end of the file, if unset.
};

struct HttpReply {
  int status = 0;
  std::string redirect;  // An absolute URL, if the reply is a redirect.
};

// Sends one request at a time over libcurl, reusing connections. Redirects are left to the caller,
// and a request carries a token or login only if its scheme, host and port are the endpoint's.
//
// Any HTTP status is a reply; a failure of the network is UNAVAILABLE. Not thread-safe.
class HttpSession {
 public:
  // `options` must outlive the session.
  explicit HttpSession(const HubOptions& options);

  absl::StatusOr<HttpReply> Head(const std::string& url);
  absl::StatusOr<HttpReply> Get(const std::string& url, HttpRange range, const BodySink& sink);

  // A header of the latest reply. Empty if it has none of that name.
  std::string Header(const char* name) const;

  // The latest reply's Retry-After, whether that is a number or a date. Zero if it has none.
  std::chrono::seconds RetryAfter() const;

 private:
  absl::StatusOr<HttpReply> Send(const std::string& url, HttpRange range, const BodySink* sink);

  const HubOptions& options_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace cistern
