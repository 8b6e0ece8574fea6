#include "scheduler/api/http/connection.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <utility>

#include "scheduler/engine/field_error.h"

namespace cistern {
namespace {

// A read that could run into the next request is small, since what it brings is then held.
constexpr uint64_t kMinReadBytes = 2 * kKiB;
constexpr uint64_t kMaxReadBytes = 64 * kKiB;

// Covers a body's place in the intake's queue, which it keeps even if its client leaves.
constexpr int64_t kMinBodyChargeBytes = kKiB;

// Longer than proxies keep theirs, so that it is they who close an idle connection.
constexpr std::chrono::minutes kKeepAliveTimeout(15);

bool IsPrintable(std::string_view text) { return std::ranges::all_of(text, absl::ascii_isprint); }

// For the count of rejections.
absl::Status KindOf(const HttpError& error) {
  if (error.status == 401) return absl::UnauthenticatedError(error.message);
  if (error.status == 403) return absl::PermissionDeniedError(error.message);
  if (error.status == 408) return absl::DeadlineExceededError(error.message);
  if (error.status == 413) return absl::OutOfRangeError(error.message);
  if (error.status == 429) return absl::ResourceExhaustedError(error.message);
  if (error.status == 503) return absl::UnavailableError(error.message);
  return absl::InvalidArgumentError(error.message);
}

}  // namespace

Connection::Connection(Socket socket, RouteContext& context, ByteBudget& seats,
                       std::function<void()> wake)
    : socket_(std::move(socket)),
      context_(context),
      seats_(seats),
      wake_(std::move(wake)),
      parser_(context.services.limits.max_request_bytes) {}

Connection::Need Connection::need() const {
  if (state_ == State::kClosed) return Need::kClose;
  if (has_work_ || !unsent_.empty()) return Need::kWritable;
  if (state_ == State::kWaitingForRoom || state_ == State::kReplying) return Need::kWake;
  const bool has_input = state_ != State::kLingering && socket_.has_buffered_input();
  return has_input ? Need::kWritable : Need::kReadable;
}

void Connection::Advance() {
  if (!Flush()) return;
  has_work_ = false;
  if (state_ == State::kShakingHands) ShakeHands();
  if (state_ == State::kReadingHead) ReadHead();
  if (state_ == State::kWaitingForRoom) TakeRoom();
  if (state_ == State::kReadingBody) ReadBody();
  if (state_ == State::kReplying) WritePiece();
  if (state_ == State::kFlushing && unsent_.empty()) EndRequest();
  if (state_ == State::kLingering) Linger();
}

void Connection::CheckDeadline(Clock::time_point now) {
  const Need waiting_for = need();
  if (waiting_for == Need::kWake || waiting_for == Need::kClose) return;
  const bool kept_alive = state_ == State::kReadingHead && has_served_ && !parser_->begun() &&
                          waiting_for == Need::kReadable;
  if (now - since_ < (kept_alive ? kKeepAliveTimeout : context_.services.limits.stall_timeout)) {
    return;
  }
  if (waiting_for == Need::kWritable) {
    socket_.DiscardOnClose();
    Enter(State::kClosed);
  } else if (state_ == State::kLingering || !parser_->begun()) {
    Enter(State::kClosed);
  } else {
    Refuse({408, "the request was not sent in time"});
    Advance();
  }
}

std::optional<Connection::Clock::time_point> Connection::idle_since() const {
  const bool idle = state_ == State::kShakingHands || state_ == State::kReadingHead ||
                    state_ == State::kLingering;
  return idle ? std::optional(since_) : std::nullopt;
}

bool Connection::is_owed_reply() const {
  if (request_ && request_->seat) return true;
  return had_seat_ && (replying() || !socket_.delivered());
}

void Connection::Enter(State state) {
  state_ = state;
  since_ = Clock::now();
}

// The whole handshake has one deadline, however many steps it takes.
void Connection::ShakeHands() {
  const Socket::Handshake progress = socket_.ShakeHands();
  has_work_ = progress == Socket::Handshake::kWantsToWrite;
  if (progress == Socket::Handshake::kDone) Enter(State::kReadingHead);
  if (progress == Socket::Handshake::kFailed) Enter(State::kClosed);
}

void Connection::ReadHead() {
  const bool begun = parser_->begun();
  Receive(nullptr);
  if (state_ != State::kReadingHead) return;
  if (!begun && parser_->begun()) since_ = Clock::now();
  if (parser_->head_done()) BeginRequest();
}

void Connection::BeginRequest() {
  RequestHead& head = parser_->head();
  Request& request = request_.emplace(context_);
  request.route = FindRoute(head.path);
  request.exchange.wake = wake_;
  request.exchange.path = std::move(head.path);
  request.exchange.request_id = std::move(head.request_id);
  if (std::optional<HttpError> refusal = Admit()) {
    Refuse(*std::move(refusal));
  } else {
    WaitForRoom();
  }
}

// Decides all that can be decided before any of the body is read.
std::optional<HttpError> Connection::Admit() {
  const RequestHead& head = parser_->head();
  const Route* const route = request_->route;
  const uint64_t max_bytes = context_.services.limits.max_request_bytes;
  if (route == nullptr) return HttpError{404, "no such route"};
  const absl::StatusOr<KeyId> key = Authorize(*route);
  if (!key.ok()) return ToHttpError(key.status());
  request_->exchange.key = *key;
  if (head.method != route->method && (head.method != "HEAD" || route->method != "GET")) {
    return HttpError{405, fmt::format("{} takes {}", route->path, route->method)};
  }
  if (head.encoded) return HttpError{415, "compressed bodies are not accepted"};
  if (head.content_bytes > max_bytes) return BodyTooLarge(max_bytes);
  if (!route->takes_body()) return std::nullopt;
  if (context_.draining) return ToHttpError(ShuttingDown());
  request_->seat = seats_.TryCharge(1);
  if (!request_->seat) return HttpError{429, "too many requests are open"};
  had_seat_ = true;
  return std::nullopt;
}

absl::StatusOr<KeyId> Connection::Authorize(const Route& route) {
  const Security& security = context_.security;
  const std::string authorization = std::move(parser_->head().authorization);
  if (route.privilege() != Privilege::kNone && security.wants_client_certificates() &&
      !socket_.has_client_certificate()) {
    return absl::PermissionDeniedError("this needs a client certificate");
  }
  return security.access.Check(route.privilege(), authorization);
}

// A body that its route has no use for is thrown away as it comes, and needs no room.
void Connection::WaitForRoom() {
  Enter(State::kWaitingForRoom);
  if (!request_->route->takes_body()) return;
  const RequestHead& head = parser_->head();
  const int64_t max_bytes = context_.services.limits.max_request_bytes;
  const int64_t known_bytes = std::max<int64_t>(head.content_bytes, kMinBodyChargeBytes);
  request_->place_in_line = context_.services.memory.bodies().ChargeWhenFree(
      head.chunked ? max_bytes : std::min(known_bytes, max_bytes),
      request_->room.emplace(request_->exchange).callback());
}

void Connection::TakeRoom() {
  if (std::optional<Pending<Charge>>& room = request_->room) {
    if (!room->ready()) return;
    Body& body = request_->exchange.body;
    body.charge = *std::move(room->result());
    body.text.reserve(body.charge.bytes());
    room.reset();
  }
  Enter(State::kReadingBody);
  if (parser_->head().expects_continue && !parser_->done() && unparsed_.empty()) {
    unsent_ = "HTTP/1.1 100 Continue\r\n\r\n";
    Flush();
  }
}

void Connection::ReadBody() {
  Body& body = request_->exchange.body;
  if (!parser_->done()) Receive(request_->route->takes_body() ? &body.text : nullptr);
  if (state_ != State::kReadingBody || !parser_->done()) return;
  // A chunked body's size is known only now. The copy is made while the charge covers both.
  if (const int64_t size = std::ssize(body.text); 2 * size <= body.charge.bytes()) {
    body.text.shrink_to_fit();
    body.charge.ShrinkTo(std::max(size, kMinBodyChargeBytes));
  }
  request_->reply = request_->route->handler(request_->exchange);
  Enter(State::kReplying);
}

// Parses what is held and, if that does not finish the head or the body, one read more.
void Connection::Receive(std::string* body) {
  const State state = state_;
  ParseInput(body);
  const bool finished = state == State::kReadingHead ? parser_->head_done() : parser_->done();
  if (state_ == state && !finished) {
    std::array<char, kMaxReadBytes> buffer;
    const size_t wanted = std::clamp(parser_->body_bytes_due(), kMinReadBytes, kMaxReadBytes);
    if (const std::optional<size_t> size = socket_.Read(std::span(buffer).first(wanted))) {
      unparsed_.append(buffer.data(), *size);
      ParseInput(body);
    } else {
      Enter(State::kClosed);
    }
  }
  unparsed_.shrink_to_fit();
}

void Connection::ParseInput(std::string* body) {
  std::string_view input = unparsed_;
  std::optional<HttpError> error = parser_->Parse(input, body);
  unparsed_.erase(0, unparsed_.size() - input.size());
  if (error) Refuse(*std::move(error));
}

// Replies without reading any further. If that leaves part of the request unread, the next one
// cannot be found, so the connection will close.
void Connection::Refuse(HttpError error) {
  if (!request_) request_.emplace(context_);
  const Route* const route = request_->route;
  if (route != nullptr && route->kind == Route::Kind::kInference) {
    context_.services.metrics.CountRejection(KindOf(error));
  }
  RequestHead& head = parser_->head();
  if (!parser_->done() || head.encoded || error.status == 431) {
    head.keep_alive = false;
    unparsed_.clear();
  }
  const Body dropped = std::move(request_->exchange.body);
  request_->reply = ReplyWithError(request_->exchange, std::move(error));
  Enter(State::kReplying);
}

void Connection::WritePiece() {
  Request& request = *request_;
  const Progress progress = request.reply.Resume();
  const std::string piece = request.exchange.json.Take();
  const bool done = progress == Progress::kDone;
  const bool is_stream = request.exchange.content_type == kEventStreamType;
  if (!request.head_sent && (done || is_stream || !piece.empty())) {
    request.head_sent = true;
    unsent_ += ResponseHead(done && !is_stream ? std::optional(piece.size()) : std::nullopt);
  }
  if (parser_->head().method != "HEAD") {
    if (request.chunked && !piece.empty()) {
      unsent_ += fmt::format("{:x}\r\n{}\r\n", piece.size(), piece);
    } else {
      unsent_ += piece;
    }
    if (request.chunked && done) unsent_ += "0\r\n\r\n";
  }
  has_work_ = progress == Progress::kMore;
  // A client that has its whole reply can be sure that its request holds nothing any more.
  if (done) request_.reset();
  Enter(done ? State::kFlushing : State::kReplying);
  Flush();
}

// Also chooses how the body is framed: by its size if that is known, else in chunks, or for
// HTTP/1.0 by closing the connection.
std::string Connection::ResponseHead(std::optional<size_t> content_bytes) {
  const Exchange& exchange = request_->exchange;
  RequestHead& head = parser_->head();
  std::string text = fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n", exchange.status,
                                 ReasonPhrase(exchange.status), exchange.content_type);
  if (content_bytes) {
    text += fmt::format("Content-Length: {}\r\n", *content_bytes);
  } else if (head.is_http_1_1) {
    request_->chunked = true;
    text += "Transfer-Encoding: chunked\r\n";
  } else {
    head.keep_alive = false;
  }
  if (context_.draining) head.keep_alive = false;
  if (!head.keep_alive) {
    text += "Connection: close\r\n";
  } else if (!head.is_http_1_1) {
    text += "Connection: keep-alive\r\n";
  }
  if (exchange.content_type == kEventStreamType) {
    text += "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n";
  }
  if (exchange.status == 401) text += "WWW-Authenticate: Bearer\r\n";
  if (exchange.status == 405) text += fmt::format("Allow: {}\r\n", request_->route->method);
  if (exchange.status == 415) text += "Accept-Encoding: identity\r\n";
  if (exchange.status == 429) text += "Retry-After: 1\r\n";
  if (!exchange.request_id.empty() && IsPrintable(exchange.request_id)) {
    text += fmt::format("X-Request-Id: {}\r\n", exchange.request_id);
  }
  return text + "\r\n";
}

void Connection::EndRequest() {
  if (!parser_->head().keep_alive) {
    has_work_ = !socket_.FinishWriting();
    if (!has_work_) Enter(State::kLingering);
    return;
  }
  parser_.emplace(context_.services.limits.max_request_bytes);
  has_served_ = true;
  has_work_ = !unparsed_.empty();
  Enter(State::kReadingHead);
}

void Connection::Linger() {
  if (!socket_.Skip()) Enter(State::kClosed);
}

// True if nothing is left to send.
bool Connection::Flush() {
  if (unsent_.empty()) return true;
  const std::optional<size_t> size = socket_.Write(unsent_);
  if (!size) {
    Enter(State::kClosed);
    return false;
  }
  unsent_.erase(0, *size);
  unsent_.shrink_to_fit();
  return unsent_.empty();
}

}  // namespace cistern
