#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "cistern/v1/inference.pb.h"
#include "common/field_error.h"
#include "scheduler/api/batch_request.h"
#include "scheduler/api/grpc/parse_message.h"
#include "scheduler/api/grpc/services/inference_handler.h"
#include "scheduler/api/grpc/services/methods.h"
#include "scheduler/dialects/http_error.h"

namespace cistern::grpc_api {
namespace {

// One piece can be on its way to the socket while the next waits for the client.
constexpr int64_t kUnsentBytes = 4 * kPieceBytes;

class RunBatchRow final : public InferenceHandler {
 public:
  using InferenceHandler::InferenceHandler;

  void OnMessage(std::shared_ptr<Body> body) override {
    const Generation::Listener listener = [this, mailbox = call().mailbox()] {
      mailbox.Post([this] { Resume(); });
    };
    Offload(
        body->size(),
        [&services = services(), body, key = call().key(), listener] {
          return Start(services, *body, key, listener);
        },
        [this](Started started) {
          reply_ = std::move(started.reply);
          reply_ ? Resume() : Fail(started.refusal);
        });
  }

  void OnWritten() override { Resume(); }

 private:
  // Either a reply, or why the row was refused.
  struct Started {
    std::unique_ptr<BatchReply> reply;
    absl::Status refusal;
  };

  static absl::StatusOr<Started> Start(const Services& services, Body& body, KeyId key,
                                       const Generation::Listener& listener) {
    const int64_t body_bytes = body.size();
    auto message = std::make_unique<v1::RunBatchRowRequest>();
    RETURN_IF_ERROR(ParseMessage(body.Take(), *message));
    const std::string& wanted = message->model_fingerprint();
    if (!wanted.empty() && wanted != services.model.fingerprint) {
      return absl::FailedPreconditionError(fmt::format(
          "model_fingerprint: the server now has another model, {}", services.model.name));
    }
    RETURN_IF_ERROR(services.identity.Check(message->model_identity()));
    const int job_max_model_len = message->max_model_len();
    absl::StatusOr<ParsedRequest> request =
        ParseBatchRequest(services, message->url(), message->body());
    message.reset();
    if (request.ok()) request->draft.key = key;
    absl::StatusOr<Accepted> accepted =
        request.ok() ? Accept(services, *std::move(request), body_bytes, listener, kUnsentBytes)
                     : request.status();
    if (accepted.ok()) {
      return Started{.reply = std::make_unique<BatchReply>(services.model, *std::move(accepted))};
    }
    services.metrics.CountRejection(accepted.status());
    if (IsContextError(accepted.status()) && services.capacity.max_model_len < job_max_model_len) {
      return absl::FailedPreconditionError(fmt::format(
          "max_model_len: a row does not fit, as the server's context has shrunk from {} tokens to "
          "{}; restart it with its earlier --max-model-len and --memory",
          job_max_model_len, services.capacity.max_model_len));
    }
    return Started{.refusal = accepted.status()};
  }

  void Resume() {
    if (!reply_ || !call().writable()) return;
    const std::optional<absl::Status> ending = reply_->ending();
    if (!ending) return;
    if (!ending->ok()) {
      Fail(*ending);
      return;
    }
    v1::RunBatchRowResponse response;
    response.set_body(reply_->NextPiece());
    if (!response.body().empty()) {
      call().Write(response.SerializeAsString());
      return;
    }
    const Usage usage = reply_->usage();
    v1::Usage& counts = *response.mutable_usage();
    counts.set_prompt_tokens(static_cast<int>(usage.num_prompt_tokens));
    counts.set_completion_tokens(static_cast<int>(usage.num_generated_tokens));
    counts.set_cached_tokens(static_cast<int>(usage.num_cached_tokens));
    counts.set_reasoning_tokens(static_cast<int>(reply_->num_reasoning_tokens()));
    reply_.reset();
    call().FinishWith(response.SerializeAsString());
  }

  void Fail(const absl::Status& failure) {
    reply_.reset();
    if (IsRetryable(failure)) {
      call().Finish(failure);
      return;
    }
    const HttpError error = ToHttpError(failure);
    v1::RunBatchRowResponse response;
    response.mutable_error()->set_status_code(error.status);
    response.mutable_error()->set_message(error.message);
    response.mutable_error()->set_param(error.param);
    response.mutable_error()->set_code(error.code);
    call().FinishWith(response.SerializeAsString());
  }

  std::unique_ptr<BatchReply> reply_;
};

}  // namespace

Method BatchRowMethod(const Services& services) {
  return MethodOf<RunBatchRow>("/cistern.v1.InferenceService/RunBatchRow", CallKind::kInference,
                               services);
}

}  // namespace cistern::grpc_api
