#include "scheduler/api/grpc/server_call.h"

#include <grpc/grpc.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "scheduler/api/grpc/error_details.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/engine/telemetry/metrics.h"

namespace cistern::grpc_api {
namespace {

// A client's reading time depends on the number of messages, and a token's message is much shorter
// here than in JSON. So ReadPace counts each message as at least this many bytes.
constexpr int64_t kMinPacedBytes = 128;

// How long the status of a call that was cut may wait for the socket.
constexpr std::chrono::milliseconds kCutStatusTimeout(100);

std::string_view ViewOf(const grpc::string_ref& text) { return {text.data(), text.size()}; }

// Without a copy.
grpc::ByteBuffer ToBuffer(std::string message) {
  auto* owner = new std::string(std::move(message));
  const auto destroy = [](void* text) { delete static_cast<std::string*>(text); };
  const grpc::Slice slice(owner->data(), owner->size(), destroy, owner);
  return {&slice, 1};
}

}  // namespace

ServerCall::ServerCall(const Shared& shared, grpc::AsyncGenericService& service,
                       grpc::ServerCompletionQueue& queue)
    : shared_(shared), read_pace_(shared.limits.stall_timeout) {
  context_.AsyncNotifyWhenDone(TagOf(Event::kClosed));
  service.RequestCall(&context_, &stream_, &queue, &queue, TagOf(Event::kArrived));
}

ServerCall::~ServerCall() {
  if (upload_) upload_->on_change = nullptr;
}

// If the client sent a header of the same name, the relay's is the last one.
std::optional<StreamTag> ServerCall::stream_tag() const {
  const auto [first, end] =
      context_.client_metadata().equal_range({StreamTag::kName.data(), StreamTag::kName.size()});
  return first == end ? std::nullopt : StreamTag::Parse(ViewOf(std::prev(end)->second));
}

// Checks the number of entries, as gRPC limits only their bytes.
absl::Status ServerCall::CheckMetadata() const {
  const int64_t num_sent = std::ssize(context_.client_metadata()) - 1;  // Less the stream's tag.
  if (num_sent <= kMaxMetadataEntries) return absl::OkStatus();
  return absl::OutOfRangeError(
      fmt::format("the metadata has more than {} entries", kMaxMetadataEntries));
}

// Headers can be larger as sent, since gRPC does not show them all, or once they are decompressed.
int ServerCall::NumSlots(const Upload& upload) const {
  size_t bytes = context_.host().size();
  for (const auto& [name, value] : context_.client_metadata()) bytes += name.size() + value.size();
  return std::max(static_cast<int64_t>(bytes), upload.header_bytes) > kMetadataBytesPerCall ? 2 : 1;
}

Caller ServerCall::caller() const {
  Caller caller{.host = context_.host()};
  for (const auto& [name, value] : context_.client_metadata()) {
    if (name == "authorization" && caller.authorization.empty())
      caller.authorization = ViewOf(value);
    if (IsProxyHeader(ViewOf(name))) caller.relayed = true;
  }
  return caller;
}

void ServerCall::Serve(const Method& method, KeyId key, std::shared_ptr<Upload> upload) {
  kind_ = method.kind;
  key_ = key;
  is_probe_ = method.privilege == Privilege::kNone;
  upload_ = std::move(upload);
  upload_->on_change = [this] { OnInput(); };
  handler_ = method.make_handler(*this);
  Read();
}

void ServerCall::OnEvent(Event event, bool ok) {
  if (event == Event::kClosed) {
    OnClosed();
    return;
  }
  sending_since_.reset();
  if (ok && !ending_) handler_->OnWritten();
}

void ServerCall::OnTick(Clock::time_point now, bool crowded) {
  if (!cut_reason_.ok() && sending_since_ && now - *sending_since_ >= kCutStatusTimeout) {
    Cancel(std::exchange(cut_reason_, absl::OkStatus()));
  }
  if (upload_) read_pace_.Note(upload_->reply_bytes_taken + rounding_bytes_, now);
  if (sending_since_ && read_pace_.HasStalled(*sending_since_, now, crowded)) {
    Cut(absl::DeadlineExceededError("the reply was left unread for too long"));
  }
  if (const absl::Status pace = reader_ ? reader_->CheckPace(now) : absl::OkStatus(); !pace.ok()) {
    Cut(pace);
  }
  if (!ending_) handler_->OnTick();
}

bool ServerCall::GiveWayTo(const Upload& newcomer, Clock::time_point now) {
  if (ending_) return false;
  const bool is_idle = upload_->idle_since && now - *upload_->idle_since >= kMinPauseToGiveWay;
  const bool same_connection = upload_->large_uploads == newcomer.large_uploads;
  if (is_idle && reader_) {
    Cut(absl::DeadlineExceededError("the request was sent too slowly while others waited"));
  } else if (is_idle || (reader_ && reader_->behind_another() && !same_connection)) {
    Cut(absl::ResourceExhaustedError("the server has its limit of calls: try again shortly"));
  }
  return ending_;
}

void ServerCall::Read() {
  if (ending_) return;
  reader_ = std::make_shared<MessageReader>(shared_, *upload_, kind_);
  OnInput();
}

void ServerCall::Write(std::string message) {
  if (ending_) return;
  rounding_bytes_ += std::max<int64_t>(0, kMinPacedBytes - std::ssize(message));
  BeginSending();
  stream_.Write(ToBuffer(std::move(message)), TagOf(Event::kWritten));
}

void ServerCall::Finish(const absl::Status& status) {
  if (BeginEnding()) SendStatus(status);
}

void ServerCall::FinishWith(std::string last_message) {
  if (!BeginEnding()) return;
  BeginSending();
  stream_.WriteAndFinish(ToBuffer(std::move(last_message)), {}, grpc::Status::OK,
                         TagOf(Event::kFinished));
}

void ServerCall::OnInput() {
  std::optional<MessageReader::Result> result = reader_ ? reader_->Advance() : std::nullopt;
  if (!result) return;
  reader_ = nullptr;
  // A health watch lasts as long as its channel, which is idle all the same.
  if (is_probe_) upload_->idle_since = shared_.clock.Now();
  if (!result->ok()) {
    CountRejection(result->status());
    Finish(result->status());
  } else if (std::shared_ptr<Body> body = *std::move(*result)) {
    handler_->OnMessage(std::move(body));
  } else {
    handler_->OnEndOfInput();
  }
}

void ServerCall::OnClosed() {
  closed_ = true;
  // A handler that has finished holds only the charge for a reply, which gRPC may still hold too.
  if (BeginEnding()) handler_.reset();
}

void ServerCall::BeginSending() { sending_since_ = shared_.clock.Now(); }

void ServerCall::SendStatus(const absl::Status& status) {
  BeginSending();
  stream_.Finish(WithDetails(status), TagOf(Event::kFinished));
}

// Returns false if the call was already ending. Whatever the client has sent, or still sends, is
// dropped.
bool ServerCall::BeginEnding() {
  if (std::exchange(ending_, true)) return false;
  if (upload_) upload_->Cancel();
  reader_ = nullptr;
  return true;
}

void ServerCall::Cut(const absl::Status& reason) {
  if (reader_) CountRejection(reason);
  const bool can_send = writable();
  if (BeginEnding()) std::exchange(handler_, nullptr)->OnCut(reason);
  if (can_send) {
    cut_reason_ = reason;
    SendStatus(reason);
  } else {
    Cancel(reason);
  }
}

// Unlike SendStatus this does not wait its turn, but it has no details. Unlike TryCancel it tells
// the client why.
void ServerCall::Cancel(const absl::Status& reason) {
  grpc_call_cancel_with_status(context_.c_call(), static_cast<grpc_status_code>(reason.code()),
                               std::string(MessageOf(reason)).c_str(), nullptr);
}

void ServerCall::CountRejection(const absl::Status& refusal) {
  if (kind_ == CallKind::kInference) shared_.metrics.CountRejection(refusal);
}

}  // namespace cistern::grpc_api
