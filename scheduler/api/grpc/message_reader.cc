#include "scheduler/api/grpc/message_reader.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/http2_frame.h"
#include "scheduler/api/read_pace.h"

namespace cistern::grpc_api {
namespace {

// A flag for compression, and then the size.
constexpr int64_t kPrefixBytes = 5;

// Covers a message's entry in the intake's queue, which stays even if the client leaves.
constexpr int64_t kMinChargeBytes = kKiB;

class ChargedBody final : public Body {
 public:
  ChargedBody(std::string bytes, Charge charge)
      : charge_(std::move(charge)), size_(std::ssize(bytes)), bytes_(std::move(bytes)) {}

  int64_t size() const override { return size_; }
  std::string Take() override { return std::move(bytes_); }

 private:
  Charge charge_;
  int64_t size_;
  std::string bytes_;
};

}  // namespace

MessageReader::MessageReader(const Shared& shared, Upload& upload, CallKind kind)
    : shared_(shared), upload_(upload), kind_(kind) {
  upload_.idle_since = shared_.clock.Now();
  deadline_ = *upload_.idle_since + shared_.limits.stall_timeout;
  // The window is topped up all at once, and not after each of a stream's small messages.
  if (upload_.window_bytes < kStreamWindowBytes / 2) upload_.AllowUpTo(kStreamWindowBytes);
}

MessageReader::~MessageReader() {
  upload_.idle_since.reset();
  std::list<Upload*>& line = *upload_.large_uploads;
  const bool was_first = !line.empty() && line.front() == &upload_;
  line.remove(&upload_);
  if (was_first && !line.empty()) line.front()->Notify();
}

std::optional<MessageReader::Result> MessageReader::Advance() {
  if (!message_bytes_ && std::ssize(upload_.bytes) >= kPrefixBytes) {
    if (absl::Status refusal = ReadPrefix(); !refusal.ok()) return Result(std::move(refusal));
  }
  NoteInput();
  const int64_t size = std::ssize(upload_.bytes);
  const bool whole = message_bytes_ && size >= *message_bytes_;
  if (upload_.ended && !whole) {
    if (!message_bytes_ && size == 0) return Result(std::shared_ptr<Body>());
    return Result(Invalid("the call ended in the middle of a message"));
  }
  if (!message_bytes_) return std::nullopt;

  if (state_ == State::kStarting && kind_ == CallKind::kControl) {
    StartReading();
  } else if (state_ == State::kStarting && (whole || size >= kFirstBodyBytes)) {
    state_ = State::kInLine;
    upload_.idle_since.reset();
    // Connections take turns, so that one with many large messages does not keep the rest waiting.
    if (*message_bytes_ > kSmallBodyBytes) upload_.large_uploads->push_back(&upload_);
  } else if (state_ == State::kStarting) {
    upload_.AllowUpTo(std::min(*message_bytes_, kFirstBodyBytes));
  }
  if (state_ == State::kInLine && !behind_another()) AskForCharge();
  if (state_ == State::kReading && whole) return Result(TakeMessage());
  return std::nullopt;
}

absl::Status MessageReader::CheckPace(Clock::time_point now) const {
  if (state_ == State::kInLine || state_ == State::kWaitingForCharge) return absl::OkStatus();
  if (pace_ && pace_->ShouldGiveWay(shared_.bodies, now)) {
    return absl::DeadlineExceededError("the request was sent too slowly while others waited");
  }
  if (now <= deadline_) return absl::OkStatus();
  return absl::DeadlineExceededError("the request was sent too slowly");
}

bool MessageReader::behind_another() const {
  return state_ == State::kInLine && *message_bytes_ > kSmallBodyBytes &&
         upload_.large_uploads->front() != &upload_;
}

absl::Status MessageReader::ReadPrefix() {
  if (upload_.bytes.front() != 0) {
    return absl::UnimplementedError("compressed messages are not accepted");
  }
  const int64_t size = FromBigEndian(std::string_view(upload_.bytes).substr(1, kPrefixBytes - 1));
  const int64_t limit =
      kind_ == CallKind::kInference ? shared_.limits.max_request_bytes : kMaxControlMessageBytes;
  if (size > limit) {
    return absl::OutOfRangeError(fmt::format("the message is larger than {} bytes", limit));
  }
  message_bytes_ = size;
  upload_.bytes.erase(0, kPrefixBytes);
  return absl::OkStatus();
}

// The stall timeout starts again for each part of a message, as it does for a reply.
void MessageReader::NoteInput() {
  const int64_t size = std::ssize(upload_.bytes);
  if (size <= bytes_seen_) return;
  const Clock::time_point now = shared_.clock.Now();
  if (pace_) pace_->OnBytes(size - bytes_seen_, now);
  if (upload_.idle_since) upload_.idle_since = now;
  bytes_seen_ = size;
  if (size < bytes_at_deadline_ + ReadPace::kBytesPerTimeout) return;
  bytes_at_deadline_ = size;
  deadline_ = now + shared_.limits.stall_timeout;
}

void MessageReader::AskForCharge() {
  state_ = State::kWaitingForCharge;
  const int64_t bytes =
      std::min(std::max(*message_bytes_, kMinChargeBytes), shared_.limits.max_request_bytes);
  const auto start = [this](Charge charge) {
    charge_ = std::move(charge);
    StartReading();
    upload_.Notify();  // This may destroy the reader.
  };
  waiter_ = shared_.bodies.ChargeWhenFree(
      bytes, [mailbox = Mailbox(shared_.inbox, weak_from_this()), start](Charge charge) {
        mailbox.Deliver(std::move(charge), start);
      });
}

void MessageReader::StartReading() {
  const Clock::time_point now = shared_.clock.Now();
  if (state_ == State::kWaitingForCharge) {
    pace_.emplace(charge_.bytes(), now);
    upload_.idle_since = now;
    deadline_ = now + shared_.limits.stall_timeout;
  }
  state_ = State::kReading;
  // Some clients do not send even the empty frame that ends a call while their window is zero.
  const int64_t with_spare_byte = *message_bytes_ + 1;
  upload_.Reserve(with_spare_byte);
  upload_.AllowUpTo(with_spare_byte);
}

std::shared_ptr<Body> MessageReader::TakeMessage() {
  std::string message = std::exchange(upload_.bytes, upload_.bytes.substr(*message_bytes_));
  message.resize(*message_bytes_);
  if (upload_.bytes.empty()) upload_.overdraft.reset();
  return std::make_shared<ChargedBody>(std::move(message), std::move(charge_));
}

}  // namespace cistern::grpc_api
