#include "scheduler/api/http/request_parser.h"

#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>
#include <limits>

#include "scheduler/api/key_file.h"
#include "scheduler/engine/validator.h"

namespace cistern {
namespace {

namespace http = boost::beast::http;
using boost::beast::error_code;
using boost::beast::iequals;
using BeastView = boost::beast::string_view;

constexpr size_t kMaxMethodBytes = 15;
constexpr size_t kMaxPathBytes = 255;
constexpr size_t kMaxAuthorizationBytes = kMaxKeyBytes + 64;

// Of "/path?query" or, as a proxy may send it, "http://host/path?query".
std::string_view PathOf(std::string_view target) {
  target = target.substr(0, target.find('?'));
  if (target.starts_with("http://") || target.starts_with("https://")) {
    target.remove_prefix(std::min(target.size(), target.find('/', sizeof("https://") - 1)));
  }
  return target;
}

}  // namespace

// Beast's own parser class would keep every header, which takes several times their size.
class RequestParser::Beast final : public http::basic_parser</*isRequest=*/true> {
 public:
  explicit Beast(uint64_t max_bytes) : max_body_bytes(max_bytes) {
    header_limit(kMaxHeadBytes);
    body_limit(std::numeric_limits<uint64_t>::max());
  }

  const uint64_t max_body_bytes;
  RequestHead head;
  size_t head_bytes = 0;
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

  void on_field_impl(http::field field, BeastView name, BeastView value, error_code&) override {
    if (is_header_done()) return;  // A trailer.
    if (field == http::field::expect) {
      head.expects_continue = head.is_http_1_1 && iequals(value, "100-continue");
    } else if (field == http::field::content_encoding) {
      head.encoded |= !value.empty() && !iequals(value, "identity");
    } else if (field == http::field::transfer_encoding) {
      head.encoded |= !iequals(value, "chunked");
    } else if (field == http::field::authorization) {
      if (head.authorization.empty()) head.authorization = value.substr(0, kMaxAuthorizationBytes);
    } else if (iequals(name, "x-request-id")) {
      // One byte over the limit is enough for the validator to refuse it.
      head.request_id = value.substr(0, kMaxLabelBytes + 1);
    }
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

  void on_response_impl(int, BeastView, int, error_code&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, error_code&) override {}
  void on_finish_impl(error_code&) override {}
};

RequestParser::RequestParser(uint64_t max_body_bytes)
    : beast_(std::make_unique<Beast>(max_body_bytes)) {}

RequestParser::~RequestParser() = default;

std::optional<HttpError> RequestParser::Parse(std::string_view& input, std::string* body) {
  const bool in_head = !head_done();
  beast_->body = body;
  error_code error;
  while (!error && !input.empty() && !(in_head ? head_done() : done())) {
    const size_t used = beast_->put(boost::asio::const_buffer(input.data(), input.size()), error);
    input.remove_prefix(used);
    if (in_head) beast_->head_bytes += used;
  }
  const bool needs_more = error == http::error::need_more;
  const size_t held_bytes = (in_head ? beast_->head_bytes : 0) + (needs_more ? input.size() : 0);
  if (error == http::error::header_limit || held_bytes > kMaxHeadBytes) {
    return HttpError{431, fmt::format("the headers are over {} bytes", kMaxHeadBytes)};
  }
  if (error == http::error::body_limit) return BodyTooLarge(beast_->max_body_bytes);
  if (error && !needs_more) return HttpError{400, "malformed HTTP: " + error.message()};
  return std::nullopt;
}

bool RequestParser::begun() const { return beast_->got_some(); }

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
