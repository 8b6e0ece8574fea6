#include "scheduler/api/grpc/server_call.h"

#include <grpc/grpc.h>

#include <utility>
#include <vector>

#include "common/rpc/grpc_status.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/engine/metrics.h"

namespace cistern::grpc_api {
namespace {

class ChargedBody final : public Body {
 public:
  ChargedBody(grpc::ByteBuffer& buffer, Charge charge)
      : charge_(std::move(charge)), size_(static_cast<int64_t>(buffer.Length())) {
    buffer_.Swap(&buffer);
    charge_.ShrinkTo(size_);
  }

  int64_t size() const override { return size_; }

  std::string Take() override {
    std::vector<grpc::Slice> pieces;
    static_cast<void>(buffer_.Dump(&pieces));  // Fails only for a buffer that was never filled.
    buffer_.Clear();
    std::string bytes;
    bytes.reserve(size_);
    for (const grpc::Slice& piece : pieces) {
      bytes.append(reinterpret_cast<const char*>(piece.begin()), piece.size());
    }
    return bytes;
  }

 private:
  Charge charge_;
  int64_t size_;
  grpc::ByteBuffer buffer_;
};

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
    : shared_(shared) {
  context_.AsyncNotifyWhenDone(TagOf(Event::kClosed));
  service.RequestCall(&context_, &stream_, &queue, &queue, TagOf(Event::kArrived));
}

// gRPC applies its own limit only once the client has acknowledged it.
absl::Status ServerCall::CheckMetadata() const {
  int64_t bytes = 0;
  for (const auto& [key, value] : context_.client_metadata()) bytes += key.size() + value.size();
  if (bytes <= kMaxMetadataBytes && std::ssize(context_.client_metadata()) <= kMaxMetadataEntries) {
    return absl::OkStatus();
  }
  return absl::OutOfRangeError(fmt::format("the metadata has more than {} entries or {} bytes",
                                           kMaxMetadataEntries, kMaxMetadataBytes));
}

std::string_view ServerCall::authorization() const {
  const auto [first, end] = context_.client_metadata().equal_range("authorization");
  if (first == end) return {};
  return {first->second.data(), first->second.size()};
}

void ServerCall::Serve(const Method& method, KeyId key, std::shared_ptr<const Descriptor> socket) {
  lane_ = method.lane;
  key_ = key;
  socket_ = std::move(socket);
  handler_ = method.make_handler(*this);
  Read();
}

void ServerCall::OnEvent(Event event, bool ok) {
  if (event == Event::kRead) {
    OnRead(ok);
  } else if (event == Event::kClosed) {
    OnClosed();
  } else {
    sending_since_.reset();
    if (ok && !ending_) handler_->OnWritten();
  }
}

void ServerCall::OnTick(Clock::time_point now) {
  if (sending_since_ && now - *sending_since_ > shared_.stall_timeout) {
    Cut(absl::DeadlineExceededError("the reply was left unread for too long"));
  }
  if (!ending_) handler_->OnTick();
}

void ServerCall::Read() {
  in_gate_ = true;
  shared_.gate.Enter(*this);
}

void ServerCall::Write(std::string message) {
  if (ending_) return;
  sending_since_ = Clock::now();
  stream_.Write(ToBuffer(std::move(message)), TagOf(Event::kWritten));
}

void ServerCall::Finish(const absl::Status& status) {
  if (std::exchange(ending_, true)) return;
  sending_since_ = Clock::now();
  stream_.Finish(ToGrpcStatus(status), TagOf(Event::kFinished));
}

void ServerCall::FinishWith(std::string last_message) {
  if (std::exchange(ending_, true)) return;
  sending_since_ = Clock::now();
  stream_.WriteAndFinish(ToBuffer(std::move(last_message)), {}, grpc::Status::OK,
                         TagOf(Event::kFinished));
}

void ServerCall::StartRead(Charge charge) {
  charge_ = std::move(charge);
  reading_ = true;
  stream_.Read(&incoming_, TagOf(Event::kRead));
}

void ServerCall::Cut(const absl::Status& reason) {
  if (!std::exchange(ending_, true)) {
    if (reading_) CountRejection(reason);
    handler_.reset();
  }
  // Unlike Finish this does not wait its turn, and unlike TryCancel it tells the client why.
  grpc_call_cancel_with_status(context_.c_call(), static_cast<grpc_status_code>(reason.code()),
                               std::string(MessageOf(reason)).c_str(), nullptr);
}

void ServerCall::OnRead(bool ok) {
  reading_ = in_gate_ = false;
  auto body = std::make_shared<ChargedBody>(incoming_, std::move(charge_));
  shared_.gate.Leave(*this, body->size());
  if (ending_) return;
  if (!ok) {
    handler_->OnEndOfInput();
  } else if (const absl::Status size = shared_.gate.CheckSize(lane_, body->size()); !size.ok()) {
    CountRejection(size);
    Finish(size);
  } else {
    handler_->OnMessage(std::move(body));
  }
}

void ServerCall::OnClosed() {
  closed_ = true;
  // A handler that has finished holds only the charge for a reply, which gRPC may still hold too.
  if (!std::exchange(ending_, true)) handler_.reset();
  if (in_gate_ && !reading_) {
    in_gate_ = false;
    shared_.gate.Leave(*this, 0);
  }
}

void ServerCall::CountRejection(const absl::Status& refusal) {
  if (lane_ == Lane::kInference) shared_.metrics.CountRejection(refusal);
}

}  // namespace cistern::grpc_api
