#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/api/http/request_head.h"
#include "scheduler/dialects/http_error.h"

namespace cistern {

// Headers are read a line at a time and most are dropped, so a head may be far larger than what a
// connection holds.
inline constexpr size_t kMaxHeadBytes = 65'536;
inline constexpr size_t kMaxRequestLineBytes = 8192;

// How much of a header is looked at. It also limits the headers that frame the body, together, and
// what lies between two chunks.
inline constexpr size_t kMaxFieldBytes = 2048;

// Parses one HTTP/1 request as its bytes arrive. It stops after the head, so that the caller can
// decide what to do with the body.
class RequestParser {
 public:
  explicit RequestParser(uint64_t max_body_bytes);
  ~RequestParser();

  // Removes from `input` what it can use, and leaves at most kMaxFieldBytes when it needs more. The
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

  std::optional<HttpError> ParseHead(std::string_view& input);
  std::optional<HttpError> AddToLine(std::string_view part);
  std::optional<HttpError> EndLine();
  std::optional<HttpError> AddHeader(std::string_view line);
  std::optional<HttpError> FeedFraming();
  std::optional<HttpError> Feed(std::string_view& input);

  std::unique_ptr<Beast> beast_;
  std::string line_;     // The current line of the head. It is cut one byte past its limit.
  std::string framing_;  // The lines that Beast has yet to take.
  size_t head_bytes_ = 0;
  bool after_cr_ = false;
  bool after_framing_line_ = false;
};

HttpError BodyTooLarge(uint64_t max_body_bytes);

// "Not Found" for 404.
std::string_view ReasonPhrase(int status);

}  // namespace cistern
