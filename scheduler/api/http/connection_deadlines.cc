// What a Connection does as time passes.
#include <algorithm>
#include <chrono>

#include "scheduler/api/http/connection.h"

namespace cistern {
namespace {

using Duration = Connection::TimePoint::duration;

// Longer than proxies keep theirs, so that it is they who close an idle connection.
constexpr std::chrono::minutes kKeepAliveTimeout(15);

// Proxies cut a reply that has been silent for as little as 15 seconds.
constexpr std::chrono::seconds kLongestSilence(10);

// Clients that split a stream at blank lines need one after a comment, or they drop the next event.
// Most versions of OpenAI's Go SDK take that line for an empty event, and fail.
constexpr std::string_view kComment = ": keep-alive\n";
constexpr std::string_view kCommentAndBlankLine = ": keep-alive\n\n";

// While body slots are short, an upload may pause for this fraction of the stall timeout.
constexpr int kPausesPerTimeout = 30;

}  // namespace

void Connection::OnTick(Shortage shortage) {
  if (state_ == State::kClosed) return;
  const TimePoint now = context_.clock.Now();
  if (need() == Need::kWritable) {
    CheckReader(now, shortage);
  } else if (state_ == State::kReplying) {
    KeepStreamAlive(now);
  } else {
    CheckSender(now, shortage);
  }
}

// The stall timeout starts again for each part of a body, as it does for a reply.
void Connection::NoteUpload(size_t num_bytes) {
  std::optional<UploadPace>& pace = request_->upload_pace;
  if (!pace && request_->read_ahead.bytes() == 0) return;  // These are still its first bytes.
  last_read_ = context_.clock.Now();
  if (pace) pace->OnBytes(static_cast<int64_t>(num_bytes), last_read_);
  if (const int64_t size = std::ssize(request_->exchange.body.text);
      size >= request_->body_bytes_at_deadline + ReadPace::kBytesPerTimeout) {
    request_->body_bytes_at_deadline = size;
    since_ = last_read_;
  }
}

void Connection::CheckSender(TimePoint now, Shortage shortage) {
  if (UploadMustGiveWay(now, shortage)) {
    Refuse({408, "the request was sent too slowly while others waited"});
    Advance();
    return;
  }
  const bool kept_alive = state_ == State::kReadingHead && has_served_ && !parser_->begun();
  if (state_ == State::kWaitingForCharge ||
      now - since_ < (kept_alive ? kKeepAliveTimeout : limits().stall_timeout)) {
    return;
  }
  if (state_ != State::kLingering && parser_->begun()) {
    Refuse({408, "the request was not sent in time"});
    Advance();
  } else if (socket_.delivered()) {
    Enter(State::kClosed);
  } else {
    CheckReader(now, shortage);  // The end of its last reply is still with the kernel.
  }
}

bool Connection::UploadMustGiveWay(TimePoint now, Shortage shortage) const {
  if (!request_ || !request_->body_slot || parser_->done()) return false;
  const std::optional<UploadPace>& pace = request_->upload_pace;
  const bool too_slow = pace && pace->ShouldGiveWay(context_.services.memory.bodies(), now);
  const bool paused =
      shortage.body_slots && (now - last_read_) * kPausesPerTimeout >= limits().stall_timeout;
  return (too_slow || paused) && !socket_.has_input();
}

void Connection::CheckReader(TimePoint now, Shortage shortage) {
  const Duration timeout = limits().stall_timeout;
  const Duration period = std::min<Duration>(timeout / 4, std::chrono::seconds(1));
  if (now < std::max(since_ + period, next_pace_check_)) return;
  next_pace_check_ = now + period;
  read_pace_.NoteWhileBlocked(socket_.TakenBytes(), now);
  const bool crowded = shortage.body_slots || shortage.memory;
  if (!read_pace_.HasStalled(since_, now, crowded)) return;

  if (state_ != State::kShakingHands) {
    context_.log.Warning("a client stopped reading its reply, and was cut off by --stall-timeout",
                         {{"request_id", parser_->head().request_id}});
  }
  if (request_) request_->exchange.cut = absl::DeadlineExceededError("the client stopped reading");
  socket_.DiscardOnClose();
  Enter(State::kClosed);
}

// A stream only ever waits between two events.
void Connection::KeepStreamAlive(TimePoint now) {
  if (request_->exchange.holds_stream && now - since_ >= kLongestSilence) {
    request_->exchange.holds_stream = false;
    Advance();
    return;
  }
  const bool is_stream = request_->head_sent && request_->exchange.content_type == kEventStreamType;
  if (!is_stream || now - last_write_ < kLongestSilence) return;
  AddToBody(parser_->head().from_go_sdk ? kComment : kCommentAndBlankLine);
  Enter(State::kReplying);
  Flush();
}

}  // namespace cistern
