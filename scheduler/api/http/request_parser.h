#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/api/http/http_error.h"

namespace cistern {

inline constexpr size_t kMaxHeadBytes = 8192;

// What is kept of a request's line and headers. Strings are cut to what could be valid.
struct RequestHead {
  std::string method;
  std::string path;  // Without the query.
  std::string request_id;
  std::string authorization;
  bool is_http_1_1 = true;
  bool keep_alive = false;
  bool expects_continue = false;
  bool encoded = false;  // Compressed, by Content-Encoding or Transfer-Encoding.
  bool chunked = false;
  uint64_t content_bytes = 0;
};

// Parses one HTTP/1 request as its bytes arrive. It stops after the head, so that the caller can
// decide what to do with the body.
class RequestParser {
 public:
  explicit RequestParser(uint64_t max_body_bytes);
  ~RequestParser();

  // Removes from `input` what it can use, and leaves at most kMaxHeadBytes when it needs more. The
  // body is appended to `body`, if that is not null. After an error it must not be called again.
  std::optional<HttpError> Parse(std::string_view& input, std::string* body);

  bool begun() const;
  bool head_done() const;
  bool done() const;

  RequestHead& head();

  // How much can be read now and be sure to be body. Zero in the head and between chunks.
  uint64_t body_bytes_due() const;

 private:
  class Beast;
  std::unique_ptr<Beast> beast_;
};

HttpError BodyTooLarge(uint64_t max_body_bytes);

// "Not Found" for 404.
std::string_view ReasonPhrase(int status);

}  // namespace cistern
