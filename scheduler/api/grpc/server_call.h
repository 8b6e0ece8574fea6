#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/api/caller.h"
#include "scheduler/api/grpc/call.h"
#include "scheduler/api/grpc/message_reader.h"
#include "scheduler/api/grpc/relay/frame_filter.h"
#include "scheduler/api/read_pace.h"

namespace cistern {
class Metrics;
}

namespace cistern::grpc_api {

// One call, from before it arrives until gRPC has answered every operation on it. The dispatcher
// passes it each event whose tag is one of its own. Its messages come from the relay, and never
// through gRPC. Use it only under the relay's mutex.
class ServerCall final : public Call {
 public:
  // What all of a server's calls share.
  struct Shared : MessageReader::Shared {
    Metrics& metrics;
  };

  enum class Event : uint8_t { kArrived, kWritten, kFinished, kClosed };
  struct Tag {
    ServerCall* call;
    Event event;
  };

  // Asks `service` for the next call to arrive.
  ServerCall(const Shared& shared, grpc::AsyncGenericService& service,
             grpc::ServerCompletionQueue& queue);
  ~ServerCall() override;

  // Once it has arrived, it must be given to either Serve or Finish.
  const std::string& path() const { return context_.method(); }
  std::optional<StreamTag> stream_tag() const;
  absl::Status CheckMetadata() const;
  int NumSlots(const Upload& upload) const;  // How many calls it counts as.
  Caller caller() const;                     // As far as its metadata shows.
  void Serve(const Method& method, KeyId key, std::shared_ptr<Upload> upload);
  bool served() const { return upload_ != nullptr; }
  CallKind kind() const { return kind_; }
  const Upload& upload() const { return *upload_; }

  // For every event but kArrived.
  void OnEvent(Event event, bool ok);
  void OnTick(Clock::time_point now, bool crowded);

  // Ends the call if the server is doing no work for it and `newcomer` has a better use for its
  // slot. Returns whether it did.
  bool GiveWayTo(const Upload& newcomer, Clock::time_point now);

  // Whether it can be destroyed.
  bool done() const { return closed_ && !sending_since_; }

  void Read() override;
  void Write(std::string message) override;
  void Finish(const absl::Status& status) override;
  void FinishWith(std::string last_message) override;
  bool writable() const override { return !ending_ && !sending_since_; }
  KeyId key() const override { return key_; }
  Mailbox mailbox() const override { return {shared_.inbox, handler_}; }

 private:
  void OnInput();
  void OnClosed();
  void BeginSending();
  void SendStatus(const absl::Status& status);
  bool BeginEnding();
  void Cut(const absl::Status& reason);
  void Cancel(const absl::Status& reason);
  void CountRejection(const absl::Status& refusal);
  Tag* TagOf(Event event) { return &tags_[static_cast<int>(event)]; }

  const Shared& shared_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Tag tags_[4] = {{this, Event::kArrived},
                  {this, Event::kWritten},
                  {this, Event::kFinished},
                  {this, Event::kClosed}};

  CallKind kind_ = CallKind::kControl;
  KeyId key_ = KeyId::kNone;
  bool is_probe_ = false;
  std::shared_ptr<Upload> upload_;

  // Mailboxes hold these two weakly, and nothing else holds them.
  std::shared_ptr<Handler> handler_;
  std::shared_ptr<MessageReader> reader_;  // Set while a message is wanted.

  ReadPace read_pace_;
  int64_t rounding_bytes_ = 0;  // What short messages count for beyond their size.
  std::optional<Clock::time_point> sending_since_;  // Set while a write or the status is under way.
  bool ending_ = false;  // It has been finished, cut or closed: the handler hears no more.
  bool closed_ = false;
  absl::Status cut_reason_;  // Set if it was cut, and its status may not have gone out yet.
};

}  // namespace cistern::grpc_api
