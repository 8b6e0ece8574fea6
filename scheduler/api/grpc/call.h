// What a method's handler sees of gRPC. All of it is used under the server's one lock.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/status.h"
#include "scheduler/api/access.h"
#include "scheduler/api/grpc/mailbox.h"

namespace cistern::grpc_api {

// A message as it arrived. It holds its charge until it is destroyed, on any thread.
class Body {
 public:
  virtual ~Body() = default;

  virtual int64_t size() const = 0;

  // Moves the bytes out. Call it only once.
  virtual std::string Take() = 0;
};

// One RPC, of any kind, as a stream of serialised messages in each direction.
class Call {
 public:
  virtual ~Call() = default;

  // Asks for another message. The first one is read without this.
  virtual void Read() = 0;

  // Neither may be called until the last Write has been answered by OnWritten. The handler hears
  // nothing more after Finish, but lives until the status has been sent.
  virtual void Write(std::string message) = 0;
  virtual void Finish(const absl::Status& status) = 0;
  virtual void FinishWith(std::string last_message) = 0;

  virtual bool writable() const = 0;
  virtual KeyId key() const = 0;

  // For posting work back to the handler. Not for use in the handler's constructor.
  virtual Mailbox mailbox() const = 0;

  void Reply(absl::StatusOr<std::string> reply) {
    reply.ok() ? FinishWith(*std::move(reply)) : Finish(reply.status());
  }
};

// Serves one call. It is destroyed at once if the call is cancelled or its client is lost.
class Handler {
 public:
  explicit Handler(Call& call) : call_(call) {}
  virtual ~Handler() = default;

  virtual void OnMessage(std::shared_ptr<Body> body) = 0;
  virtual void OnEndOfInput() { call_.Finish(Invalid("the call has no request message")); }
  virtual void OnWritten() {}
  // The server is about to destroy the handler.
  virtual void OnCut(const absl::Status& /*reason*/) {}
  virtual void OnTick() {}  // Ten times a second.

 protected:
  Call& call() const { return call_; }

 private:
  Call& call_;
};

enum class CallKind : uint8_t {
  kInference,  // Its message can be large, so it waits for a charge before it is read.
  kControl,    // Its message is tiny, and needs no charge.
};

struct Method {
  std::string path;  // "/package.Service/Method"
  CallKind kind = CallKind::kControl;
  std::function<std::unique_ptr<Handler>(Call&)> make_handler;
  Privilege privilege = Privilege::kUse;
};

inline Method Needing(Privilege privilege, Method method) {
  method.privilege = privilege;
  return method;
}

}  // namespace cistern::grpc_api
