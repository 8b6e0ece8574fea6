#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "common/status.h"
#include "scheduler/api/grpc/call.h"
#include "scheduler/api/grpc/parse_message.h"

namespace cistern::grpc_api {

// Ends a unary call with a serialised reply or an error. It may be called from any thread.
using Respond = std::function<void(absl::StatusOr<std::string>)>;

template <typename Request>
struct Asked {
  Request request;
  KeyId key = KeyId::kNone;
  std::shared_ptr<void>* hold = nullptr;  // What `serve` puts here lasts as long as the call.
};

// A unary control method. `serve(asked, respond)` must not block.
template <typename Request>
Method ControlMethod(std::string path, std::function<void(const Asked<Request>&, Respond)> serve) {
  class Unary final : public Handler {
   public:
    Unary(Call& call, const decltype(serve)& method) : Handler(call), serve_(method) {}

    void OnMessage(std::shared_ptr<Body> body) override {
      Asked<Request> asked{.key = call().key(), .hold = &hold_};
      if (const absl::Status parsed = ParseMessage(body->Take(), asked.request); !parsed.ok()) {
        call().Finish(parsed);
        return;
      }
      serve_(asked, [this, mailbox = call().mailbox()](absl::StatusOr<std::string> reply) {
        mailbox.Post([this, reply = std::move(reply)] { call().Reply(reply); });
      });
    }

   private:
    const decltype(serve)& serve_;
    std::shared_ptr<void> hold_;
  };
  return {std::move(path), CallKind::kControl,
          [serve = std::move(serve)](Call& call) { return std::make_unique<Unary>(call, serve); }};
}

// An engine's reply that responds with the message `encode(value)`, or with the engine's error.
template <typename Encode>
auto Encoded(Respond respond, Encode encode) {
  return [respond = std::move(respond), encode](const auto& value) {
    value.ok() ? respond(encode(*value).SerializeAsString()) : respond(value.status());
  };
}

}  // namespace cistern::grpc_api
