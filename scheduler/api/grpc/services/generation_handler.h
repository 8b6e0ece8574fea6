#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "scheduler/api/grpc/services/inference_handler.h"
#include "scheduler/engine/submit.h"

namespace cistern::grpc_api {

// A call that runs on the model.
class GenerationHandler : public InferenceHandler {
 public:
  // A method says how its message becomes a draft, and how much memory its reply holds.
  using Decoder = absl::StatusOr<RequestDraft> (*)(std::string_view bytes);
  using ReplySizer = ReplySize (*)(const ValidRequest&);

  GenerationHandler(Call& call, const Services& services, Decoder decode, ReplySizer reply_size)
      : InferenceHandler(call, services), decode_(decode), reply_size_(reply_size) {}

  void OnMessage(std::shared_ptr<Body> body) final {
    const Generation::Listener listener = [this, mailbox = call().mailbox()] {
      mailbox.Post([this] { Resume(); });
    };
    const auto submit = [&services = services(), decode = decode_, reply_size = reply_size_, body,
                         key = call().key(), listener] {
      const int64_t body_bytes = body->size();
      absl::StatusOr<RequestDraft> draft = decode(body->Take());
      if (draft.ok()) draft->key = key;
      absl::StatusOr<Generation> generation =
          draft.ok() ? Submit(services, *std::move(draft), body_bytes, reply_size, listener)
                     : draft.status();
      if (!generation.ok()) services.metrics.CountRejection(generation.status());
      return generation;
    };
    Offload(body->size(), submit, [this](Generation generation) {
      generation_ = std::make_shared<Generation>(std::move(generation));
      Resume();
    });
  }

  void OnWritten() final { Resume(); }

  void OnCut(const absl::Status& reason) final {
    if (generation_) generation_->Cancel(reason);
  }

 protected:
  // Called whenever the generation may have more and the call can take it.
  virtual void Advance(std::shared_ptr<Generation>& generation) = 0;

 private:
  void Resume() {
    if (generation_ && call().writable()) Advance(generation_);
  }

  Decoder decode_;
  ReplySizer reply_size_;
  std::shared_ptr<Generation> generation_;
};

// A call that replies once, when its request has ended.
class WholeReplyHandler : public GenerationHandler {
 public:
  using GenerationHandler::GenerationHandler;

 protected:
  // Called once, if the request ended OK. The generation is kept to the end of the call, because
  // the reply is part of its charge.
  virtual void Reply(const std::shared_ptr<Generation>& generation) = 0;

 private:
  void Advance(std::shared_ptr<Generation>& generation) final {
    const std::optional<absl::Status> ending = generation->ending();
    if (!ending || std::exchange(has_ended_, true)) return;
    if (ending->ok()) {
      Reply(generation);
      return;
    }
    generation.reset();
    call().Finish(*ending);
  }

  bool has_ended_ = false;
};

}  // namespace cistern::grpc_api
