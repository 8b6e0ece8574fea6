#include "scheduler/api/http/request_parser.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>
#include <limits>
#include <utility>

namespace cistern {
namespace {

namespace http = boost::beast::http;
using boost::beast::error_code;
using BeastView = boost::beast::string_view;

constexpr size_t kMaxMethodBytes = 15;
constexpr size_t kMaxPathBytes = 255;

// The path in "/path?query" or, as a proxy may send it, in "http://host/path?query".
std::string_view PathOf(std::string_view target) {
  target = target.substr(0, target.find('?'));
  if (target.starts_with("http://") || target.starts_with("https://")) {
    target.remove_prefix(std::min(target.size(), target.find('/', sizeof("https://") - 1)));
  }
  return target;
}

bool IsToken(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) ||
           std::string_view("!#$%&'*+-.^_`|~").find(c) != std::string_view::npos;
  });
}

bool IsFraming(std::string_view name) {
  return name == "content-length" || name == "transfer-encoding" || name == "connection" ||
         name == "proxy-connection";
}

HttpError Malformed(std::string_view why) { return {400, fmt::format("malformed HTTP: {}", why)}; }

HttpError BadLineEnd() { return Malformed("a line must end with CR LF"); }

HttpError TooLong(std::string_view what, size_t limit) {
  return {431, fmt::format("{} over {} bytes", what, limit)};
}

}  // namespace

// Beast parses the request line, the headers that frame the body, and the body. It is not given the
// other headers, as it needs all that it is given to be in memory at once.
class RequestParser::Beast final : public http::basic_parser</*isRequest=*/true> {
 public:
  explicit Beast(uint64_t max_bytes) : max_body_bytes(max_bytes) {
    header_limit(kMaxHeadBytes);
    body_limit(std::numeric_limits<uint64_t>::max());
  }

  const uint64_t max_body_bytes;
  RequestHead head;
  uint64_t body_bytes = 0;
  uint64_t body_bytes_due = 0;
  std::string* body = nullptr;

 private:
  void on_request_impl(http::verb, BeastView method, BeastView target, int version,
                       error_code&) override {
    head.method = method.substr(0, kMaxMethodBytes);
    head.path = PathOf(target).substr(0, kMaxPathBytes);
    head.is_http_1_1 = version == 11;
  }

  void on_header_impl(error_code&) override {
    head.keep_alive = keep_alive();
    head.chunked = chunked();
    head.content_bytes = content_length().value_or(0);
    body_bytes_due = head.content_bytes;
  }

  void on_chunk_header_impl(uint64_t size, BeastView, error_code& error) override {
    if (size > max_body_bytes - body_bytes) error = http::error::body_limit;
    body_bytes_due = size;
  }

  size_t on_body_impl(BeastView part, error_code&) override {
    if (body != nullptr) body->append(part.data(), part.size());
    body_bytes += part.size();
    body_bytes_due -= part.size();
    return part.size();
  }

  size_t on_chunk_body_impl(uint64_t, BeastView part, error_code& error) override {
    return on_body_impl(part, error);
  }

  void on_field_impl(http::field, BeastView, BeastView, error_code&) override {}
  void on_response_impl(int, BeastView, int, error_code&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, error_code&) override {}
  void on_finish_impl(error_code&) override {}
};

RequestParser::RequestParser(uint64_t max_body_bytes)
    : beast_(std::make_unique<Beast>(max_body_bytes)) {}

RequestParser::~RequestParser() = default;

std::optional<HttpError> RequestParser::Parse(std::string_view& input, std::string* body) {
  if (!head_done()) return ParseHead(input);
  beast_->body = body;
  if (std::optional<HttpError> error = Feed(input)) return error;
  if (done() || input.size() <= kMaxFieldBytes) return std::nullopt;
  return TooLong("a chunk's header or the trailers are", kMaxFieldBytes);
}

std::optional<HttpError> RequestParser::ParseHead(std::string_view& input) {
  while (!input.empty() && !head_done()) {
    const std::string_view part = input.substr(0, input.find('\n'));
    const bool ends_line = part.size() < input.size();
    input.remove_prefix(part.size() + ends_line);
    head_bytes_ += part.size() + ends_line;
    if (head_bytes_ > kMaxHeadBytes) return TooLong("the headers are", kMaxHeadBytes);
    std::optional<HttpError> error = AddToLine(part);
    if (!error && ends_line) error = EndLine();
    if (error) return error;
  }
  line_.shrink_to_fit();
  return std::nullopt;
}

// `part` has no LF, and may end with the line's CR.
std::optional<HttpError> RequestParser::AddToLine(std::string_view part) {
  if (part.empty()) return std::nullopt;
  if (std::exchange(after_cr_, part.ends_with('\r'))) return BadLineEnd();
  if (after_cr_) part.remove_suffix(1);
  if (std::ranges::any_of(part, [](char c) { return absl::ascii_iscntrl(c) && c != '\t'; })) {
    return Malformed("the head has a control character");
  }
  const bool is_first_line = !beast_->got_some();
  const size_t limit = is_first_line ? kMaxRequestLineBytes : kMaxFieldBytes;
  line_ += part.substr(0, limit + 1 - line_.size());
  if (is_first_line && line_.size() > limit) return TooLong("the request line is", limit);
  return std::nullopt;
}

std::optional<HttpError> RequestParser::EndLine() {
  if (!std::exchange(after_cr_, false)) return BadLineEnd();
  const std::string line = std::exchange(line_, {});
  const bool is_first_line = !beast_->got_some();
  if (!is_first_line && !line.empty()) return AddHeader(line);
  // Some clients send a blank line after a body.
  if (is_first_line && line.empty()) return std::nullopt;
  framing_ += line + "\r\n";
  return FeedFraming();
}

std::optional<HttpError> RequestParser::AddHeader(std::string_view line) {
  if (absl::ascii_isblank(line.front())) {  // It continues the line before.
    if (after_framing_line_) return Malformed("a header that frames the body is folded");
    return std::nullopt;
  }
  const size_t colon = line.find(':');
  if (colon == std::string_view::npos || !IsToken(line.substr(0, colon))) {
    return Malformed("a header has no valid name");
  }
  const absl::string_view text(line.data(), line.size());
  const std::string name = absl::AsciiStrToLower(text.substr(0, colon));
  const absl::string_view value = absl::StripAsciiWhitespace(text.substr(colon + 1));
  head().Note(name, {value.data(), value.size()});
  after_framing_line_ = IsFraming(name);
  if (!after_framing_line_) return std::nullopt;
  framing_.append(line).append("\r\n");
  if (framing_.size() <= kMaxFieldBytes) return std::nullopt;
  return TooLong("Connection, Content-Length and Transfer-Encoding are", kMaxFieldBytes);
}

std::optional<HttpError> RequestParser::FeedFraming() {
  std::string_view rest = framing_;
  std::optional<HttpError> error = Feed(rest);
  framing_.erase(0, framing_.size() - rest.size());
  framing_.shrink_to_fit();
  return error;
}

std::optional<HttpError> RequestParser::Feed(std::string_view& input) {
  error_code error;
  while (!error && !input.empty() && !done()) {
    input.remove_prefix(beast_->put(boost::asio::const_buffer(input.data(), input.size()), error));
  }
  if (!error || error == http::error::need_more) return std::nullopt;
  if (error == http::error::body_limit) return BodyTooLarge(beast_->max_body_bytes);
  return Malformed(error.message());
}

bool RequestParser::begun() const { return beast_->got_some() || !line_.empty(); }

bool RequestParser::head_done() const { return beast_->is_header_done(); }

bool RequestParser::done() const { return beast_->is_done(); }

RequestHead& RequestParser::head() { return beast_->head; }

uint64_t RequestParser::body_bytes_due() const { return beast_->body_bytes_due; }

HttpError BodyTooLarge(uint64_t max_body_bytes) {
  return {413, fmt::format("body: is over the limit of {} bytes", max_body_bytes), "body"};
}

std::string_view ReasonPhrase(int status) {
  return http::obsolete_reason(http::int_to_status(status));
}

}  // namespace cistern
