#include "scheduler/api/http/connection.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/utf8.h"
#include "scheduler/api/http/admission.h"
#include "scheduler/api/http/response_head.h"
#include "scheduler/api/http/web_pages.h"

namespace cistern {
namespace {

// A read that could run into the next request is small, since what it brings is then held.
constexpr uint64_t kMinReadBytes = 2 * kKiB;
constexpr uint64_t kMaxReadBytes = 64 * kKiB;

// Covers a body's entry in the intake's queue, which stays even if the client leaves.
constexpr int64_t kMinBodyChargeBytes = kKiB;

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

Connection::Connection(Socket socket, RouteContext& context, ByteBudget& body_slots,
                       std::function<void()> wake)
    : socket_(std::move(socket)),
      context_(context),
      body_slots_(body_slots),
      wake_(std::move(wake)),
      parser_(context.services.limits.max_request_bytes) {}

Connection::Need Connection::need() const {
  if (state_ == State::kClosed) return Need::kClose;
  if (has_work_ || !unsent_.empty()) return Need::kWritable;
  if (state_ == State::kWaitingForCharge || state_ == State::kReplying) return Need::kWake;
  const bool has_input = state_ != State::kLingering && socket_.has_buffered_input();
  return has_input ? Need::kWritable : Need::kReadable;
}

void Connection::Advance() {
  if (!Flush()) return;
  has_work_ = false;
  if (state_ == State::kShakingHands) ShakeHands();
  if (state_ == State::kReadingHead) ReadHead();
  if (state_ == State::kReadingFirstBytes) ReadFirstBytes();
  if (state_ == State::kWaitingForCharge) TakeCharge();
  if (state_ == State::kReadingBody) ReadBody();
  if (state_ == State::kReplying) WritePiece();
  if (state_ == State::kFlushing && unsent_.empty()) EndRequest();
  if (state_ == State::kLingering) Linger();
}

std::optional<Connection::TimePoint> Connection::idle_since() const {
  if (replying() || state_ == State::kClosed || (request_ && request_->body_slot))
    return std::nullopt;
  return since_;
}

void Connection::Evict() {
  if (!socket_.delivered()) socket_.DiscardOnClose();
  Enter(State::kClosed);
}

bool Connection::is_owed_reply() const {
  if (request_ && request_->body_slot) return true;
  return had_body_slot_ && (replying() || !socket_.delivered());
}

void Connection::Enter(State state) {
  state_ = state;
  since_ = context_.clock.Now();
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
  if (!begun && parser_->begun()) since_ = context_.clock.Now();
  if (parser_->head_done()) BeginRequest();
}

void Connection::BeginRequest() {
  RequestHead& head = parser_->head();
  // Earlier replies, once delivered, earn no time for this one.
  if (has_served_ && socket_.delivered()) {
    read_pace_ = ReadPace(limits().stall_timeout, socket_.written_bytes());
  }
  Request& request = request_.emplace(context_);
  request.route = IsPreflight(head) ? &PreflightRoute() : FindRoute(head.path);
  request.cors_headers = CorsHeaders(head, context_.security.origins);
  if (request.route != nullptr) request.exchange.dialect = request.route->dialect;
  request.exchange.wake = wake_;
  request.exchange.path = std::move(head.path);
  request.exchange.request_id = std::move(head.request_id);
  std::optional<HttpError> refusal = Admit(head, request.route, socket_, request.exchange);
  const SenderHeaders dropped = std::move(head.sender);
  if (!refusal && request.route->takes_body()) refusal = TakeBodySlot();
  if (refusal) {
    Refuse(*std::move(refusal));
  } else if (!request.route->takes_body()) {
    AskForBody(State::kReadingBody);  // It is thrown away as it comes, so it needs no charge.
  } else if (head.expects_continue && head.content_bytes > kSmallBodyBytes) {
    WaitForCharge();  // The client has offered to hold a large body back.
  } else {
    AskForBody(State::kReadingFirstBytes);
  }
}

std::optional<HttpError> Connection::TakeBodySlot() {
  request_->body_slot = body_slots_.TryCharge(1);
  if (!request_->body_slot) {
    return HttpError{429, "too many requests are open: try again, or raise --max-http-connections"};
  }
  had_body_slot_ = true;
  return std::nullopt;
}

void Connection::AskForBody(State state) {
  Enter(state);
  last_read_ = since_;
  const bool expected = std::exchange(parser_->head().expects_continue, false);
  if (expected && !parser_->done() && unparsed_.empty()) {
    unsent_ = "HTTP/1.1 100 Continue\r\n\r\n";
    Flush();
  }
}

void Connection::ReadFirstBytes() {
  std::string& text = request_->exchange.body.text;
  if (!parser_->done()) Receive(&text);
  if (state_ != State::kReadingFirstBytes) return;
  text.shrink_to_fit();
  if (parser_->done() || (std::ssize(text) >= kFirstBodyBytes && !TryReadAhead())) WaitForCharge();
}

// A body of unknown size is charged as the largest, and so waits behind large uploads. Most are
// small, so a chunked body is read on until it ends or proves large. Returns false if reading must
// stop here.
bool Connection::TryReadAhead() {
  const int64_t size = std::ssize(request_->exchange.body.text);
  if (!parser_->head().chunked || size > kSmallBodyBytes) return false;
  std::optional<Charge> charge = context_.services.memory.read_ahead().TryCharge(size);
  if (!charge) return false;
  if (request_->read_ahead.bytes() == 0) last_read_ = since_ = context_.clock.Now();
  request_->read_ahead = *std::move(charge);
  return true;
}

void Connection::WaitForCharge() {
  Request& request = *request_;
  Enter(State::kWaitingForCharge);
  last_read_ = since_;
  const RequestHead& head = parser_->head();
  const int64_t max_bytes = limits().max_request_bytes;
  int64_t bytes = head.chunked ? max_bytes : static_cast<int64_t>(head.content_bytes);
  if (parser_->done()) bytes = std::ssize(request.exchange.body.text);
  request.place_in_line = context_.services.memory.bodies().ChargeWhenFree(
      std::min(std::max(bytes, kMinBodyChargeBytes), max_bytes),
      request.pending_charge.emplace(request.exchange).callback());
}

void Connection::TakeCharge() {
  std::optional<Pending<Charge>>& pending = request_->pending_charge;
  if (!pending || !pending->ready()) return;
  Body& body = request_->exchange.body;
  body.charge = *std::move(pending->result());
  body.text.reserve(body.charge.bytes());
  request_->read_ahead = {};
  pending.reset();
  AskForBody(State::kReadingBody);
  request_->upload_pace.emplace(body.charge.bytes(), since_);
}

void Connection::ReadBody() {
  Body& body = request_->exchange.body;
  if (!parser_->done()) Receive(request_->route->takes_body() ? &body.text : nullptr);
  if (state_ != State::kReadingBody || !parser_->done()) return;
  if (body.text.starts_with(kByteOrderMark)) body.text.erase(0, kByteOrderMark.size());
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
    const uint64_t due = state == State::kReadingBody ? parser_->body_bytes_due() : 0;
    const size_t wanted = std::clamp(due, kMinReadBytes, kMaxReadBytes);
    if (const std::optional<size_t> size = socket_.Read(std::span(buffer).first(wanted))) {
      unparsed_.append(buffer.data(), *size);
      ParseInput(body);
      if (body != nullptr && *size > 0) NoteUpload(*size);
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
  RequestHead& head = parser_->head();
  if (!request_) {
    request_.emplace(context_).cors_headers = CorsHeaders(head, context_.security.origins);
    if (const Route* named = FindRoute(head.path)) request_->exchange.dialect = named->dialect;
  }
  const Route* const route = request_->route;
  if (route != nullptr && route->kind == Route::Kind::kInference) {
    context_.services.metrics.CountRejection(KindOf(error));
  }
  if (!parser_->done() || head.encoded || error.status == 431) {
    head.keep_alive = false;
    unparsed_.clear();
  }
  const Body dropped = std::move(request_->exchange.body);
  request_->place_in_line = {};
  request_->pending_charge.reset();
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
    std::string lines = std::exchange(request.cors_headers, {});
    lines += ChooseFraming(done && !is_stream ? std::optional(piece.size()) : std::nullopt);
    unsent_ += ResponseHead(request.exchange, request.route, lines);
    parser_->head().request_id = request.exchange.request_id;  // For the log, if it is cut off.
  }
  if (parser_->head().method != "HEAD") {
    AddToBody(piece);
    if (request.chunked && done) unsent_ += "0\r\n\r\n";
  }
  has_work_ = progress == Progress::kMore;
  // A client that has its whole reply can be sure that its request holds nothing any more.
  if (done) request_.reset();
  Enter(done ? State::kFlushing : State::kReplying);
  Flush();
}

// A body is framed by its size if that is known, else in chunks, or for HTTP/1.0 by closing the
// connection. Returns the header lines that say so.
std::string Connection::ChooseFraming(std::optional<size_t> content_bytes) {
  RequestHead& head = parser_->head();
  std::string lines;
  if (content_bytes) {
    lines = fmt::format("Content-Length: {}\r\n", *content_bytes);
  } else if (head.is_http_1_1) {
    request_->chunked = true;
    lines = "Transfer-Encoding: chunked\r\n";
  } else {
    head.keep_alive = false;
  }
  if (context_.draining) head.keep_alive = false;
  if (!head.keep_alive) return lines + "Connection: close\r\n";
  return head.is_http_1_1 ? lines : lines + "Connection: keep-alive\r\n";
}

void Connection::AddToBody(std::string_view piece) {
  if (request_->chunked && !piece.empty()) {
    unsent_ += fmt::format("{:x}\r\n{}\r\n", piece.size(), piece);
  } else {
    unsent_ += piece;
  }
}

void Connection::EndRequest() {
  if (!parser_->head().keep_alive) {
    has_work_ = !socket_.FinishWriting();
    if (!has_work_) Enter(State::kLingering);
    return;
  }
  parser_.emplace(limits().max_request_bytes);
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
  if (*size > 0) last_write_ = context_.clock.Now();
  unsent_.erase(0, *size);
  unsent_.shrink_to_fit();
  return unsent_.empty();
}

}  // namespace cistern
