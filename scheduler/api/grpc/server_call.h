#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/api/grpc/call.h"
#include "scheduler/api/grpc/listener.h"
#include "scheduler/api/grpc/read_gate.h"

namespace cistern {
class Metrics;
}

namespace cistern::grpc_api {

// One call, from before it arrives until gRPC has answered every operation on it. It belongs to the
// server's thread, which passes it each event whose tag is one of its own.
class ServerCall final : public Call, public Reader {
 public:
  // What all of a server's calls share.
  struct Shared {
    std::shared_ptr<Inbox> inbox;
    ReadGate& gate;
    Metrics& metrics;
    Clock::duration stall_timeout;
  };

  enum class Event : uint8_t { kArrived, kRead, kWritten, kFinished, kClosed };
  struct Tag {
    ServerCall* call;
    Event event;
  };

  // Asks `service` for the next call to arrive.
  ServerCall(const Shared& shared, grpc::AsyncGenericService& service,
             grpc::ServerCompletionQueue& queue);

  // Once it has arrived, it must be given to either Serve or Finish.
  const std::string& path() const { return context_.method(); }
  std::string peer() const { return context_.peer(); }
  absl::Status CheckMetadata() const;
  std::string_view authorization() const;
  void Serve(const Method& method, KeyId key, std::shared_ptr<const Descriptor> socket);
  bool served() const { return socket_ != nullptr; }

  // For every event but kArrived.
  void OnEvent(Event event, bool ok);
  void OnTick(Clock::time_point now);

  // Whether it can be destroyed.
  bool done() const { return closed_ && !reading_ && !sending_since_; }

  void Read() override;
  void Write(std::string message) override;
  void Finish(const absl::Status& status) override;
  void FinishWith(std::string last_message) override;
  bool writable() const override { return !ending_ && !sending_since_; }
  KeyId key() const override { return key_; }
  Mailbox mailbox() const override { return {shared_.inbox, handler_}; }

  Lane lane() const override { return lane_; }
  const void* connection() const override { return socket_.get(); }
  int64_t ConnectionBytesRead() const override { return BytesRead(*socket_); }
  void StartRead(Charge charge) override;
  void Cut(const absl::Status& reason) override;

 private:
  void OnRead(bool ok);
  void OnClosed();
  void CountRejection(const absl::Status& refusal);
  Tag* TagOf(Event event) { return &tags_[static_cast<int>(event)]; }

  const Shared& shared_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Tag tags_[5] = {{this, Event::kArrived},
                  {this, Event::kRead},
                  {this, Event::kWritten},
                  {this, Event::kFinished},
                  {this, Event::kClosed}};

  Lane lane_ = Lane::kControl;
  KeyId key_ = KeyId::kNone;
  std::shared_ptr<const Descriptor> socket_;
  std::shared_ptr<Handler> handler_;  // Mailboxes hold it weakly, and nothing else holds it.
  Charge charge_;
  grpc::ByteBuffer incoming_;

  bool in_gate_ = false;
  bool reading_ = false;
  std::optional<Clock::time_point> sending_since_;  // Set while a write or the status is under way.
  bool ending_ = false;  // It has been finished, cut or closed: the handler hears no more.
  bool closed_ = false;
};

}  // namespace cistern::grpc_api
