#include "scheduler/batch/remote_runner.h"

#include <atomic>
#include <chrono>
#include <future>
#include <utility>

#include "cistern/v1/inference.grpc.pb.h"
#include "scheduler/batch/spool.h"
#include "scheduler/client/server_channel.h"

namespace cistern {
namespace {

constexpr std::chrono::seconds kConnectTimeout(20);
constexpr std::chrono::seconds kProbeTimeout(2);
constexpr std::chrono::milliseconds kLoadPoll(200);
constexpr int64_t kMaxUnreadBytes = 32 * kMiB;

// The server reports a row's own error in a reply message, so a failed call is never the row's
// fault. A passing failure, such as a reset or a timeout, is made retryable. One that every row
// would meet, such as a refused key, is left to end the job.
absl::Status ToJobFailure(const absl::Status& failure) {
  switch (failure.code()) {
    case absl::StatusCode::kCancelled:
    case absl::StatusCode::kUnknown:
    case absl::StatusCode::kDeadlineExceeded:
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kInternal:
      return absl::UnavailableError(failure.message());
    default:
      return failure;
  }
}

// A call that reads its reply into a spool, on gRPC's threads.
class RowCall final : public grpc::ClientReadReactor<v1::RunBatchRowResponse> {
 public:
  RowCall(const ServerChannel& server, v1::InferenceService::Stub& stub,
          v1::RunBatchRowRequest request, Spool& reply, std::function<void()> on_end)
      : server_(server), request_(std::move(request)), reply_(reply), on_end_(std::move(on_end)) {
    stub.async()->RunBatchRow(context_.get(), &request_, this);
    StartRead(&part_);
    StartCall();
  }
  ~RowCall() override {
    if (!answer_.valid()) return;
    context_->TryCancel();
    answer_.wait();
  }

  absl::StatusOr<Attempt::Answer> TakeAnswer() { return answer_.get(); }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return;
    has_last_part_ = part_.has_error() || part_.has_usage();
    if (part_.has_error()) {
      const v1::BatchRowError& error = part_.error();
      partial_answer_.error = {error.status_code(), error.message(), error.param(), error.code()};
    } else if (part_.has_usage()) {
      partial_answer_.usage = {part_.usage().prompt_tokens(), part_.usage().cached_tokens(),
                               part_.usage().completion_tokens()};
    } else if (spool_status_.ok()) {
      spool_status_ = reply_.Append(part_.body());
    }
    StartRead(&part_);
  }

  // Another thread may destroy this call as soon as the promise is set.
  void OnDone(const grpc::Status& status) override {
    const std::function<void()> on_end = std::move(on_end_);
    auto promise = std::move(promise_);
    if (!spool_status_.ok()) {
      promise.set_value(absl::DataLossError(spool_status_.message()));
    } else if (!status.ok()) {
      promise.set_value(ToJobFailure(server_.Explain(status)));
    } else if (!has_last_part_) {
      promise.set_value(absl::UnavailableError("the server's reply was cut short"));
    } else {
      promise.set_value(std::move(partial_answer_));
    }
    on_end();
  }

  const ServerChannel& server_;
  const std::unique_ptr<grpc::ClientContext> context_ = server_.NewContext();
  const v1::RunBatchRowRequest request_;
  Spool& reply_;
  std::function<void()> on_end_;

  v1::RunBatchRowResponse part_;
  Attempt::Answer partial_answer_;
  bool has_last_part_ = false;
  absl::Status spool_status_;
  std::promise<absl::StatusOr<Attempt::Answer>> promise_;
  std::future<absl::StatusOr<Attempt::Answer>> answer_ = promise_.get_future();
};

struct RemoteAttempt final : Attempt {
  explicit RemoteAttempt(std::atomic<int64_t>& unread_bytes) : reply(unread_bytes) {}

  absl::StatusOr<Answer> TakeAnswer() override { return std::exchange(call, {})->TakeAnswer(); }
  absl::StatusOr<std::string> NextPiece() override { return reply.NextPiece(); }

  Spool reply;
  std::unique_ptr<RowCall> call;
};

class RemoteRunner final : public Runner {
 public:
  RemoteRunner(ServerChannel server, std::chrono::milliseconds load_timeout, Shutdown& shutdown)
      : server_(std::move(server)), load_timeout_(load_timeout), shutdown_(shutdown) {}

  absl::Status FetchModelInfo() {
    ASSIGN_OR_RETURN(const v1::GetModelInfoResponse info, GetModelInfo(kConnectTimeout));
    if (!info.has_identity()) {
      return absl::UnimplementedError("the server is too old to run this batch: upgrade it");
    }
    model_ = {.name = info.name(),
              .fingerprint = info.fingerprint(),
              .identity = info.identity(),
              .has_chat_template = info.has_chat_template(),
              .max_request_bytes = info.max_request_bytes(),
              .max_num_seqs = info.max_num_seqs()};
    max_model_len_ = info.max_model_len();
    return absl::OkStatus();
  }

  absl::Status Begin() override {
    const auto deadline = std::chrono::steady_clock::now() + load_timeout_;
    while (model_.identity.empty()) {
      if (const auto reason = shutdown_.WaitFor(kLoadPoll)) return AsInterruption(*reason);
      const absl::StatusOr<v1::GetModelInfoResponse> info = GetModelInfo(kProbeTimeout);
      if (info.ok()) model_.identity = info->identity();
      if (model_.identity.empty() && std::chrono::steady_clock::now() > deadline) {
        return WithContext(
            info.ok() ? absl::UnavailableError("the server is starting") : info.status(),
            "gave up at --retry-timeout");
      }
    }
    return absl::OkStatus();
  }

  const Model& model() const override { return model_; }

  absl::StatusOr<std::unique_ptr<Attempt>> Start(std::string_view url, std::string_view body,
                                                 std::function<void()> on_end) override {
    v1::RunBatchRowRequest request;
    request.set_url(std::string(url));
    request.set_body(std::string(body));
    request.set_model_fingerprint(model_.fingerprint);
    request.set_model_identity(model_.identity);
    request.set_max_model_len(max_model_len_);
    auto attempt = std::make_unique<RemoteAttempt>(unread_bytes_);
    attempt->call = std::make_unique<RowCall>(server_, stub_, std::move(request), attempt->reply,
                                              std::move(on_end));
    return attempt;
  }

  // Only a timeout is reported here, as any other failure also ends the attempts.
  absl::Status Probe() override {
    const absl::Status status = GetModelInfo(kProbeTimeout).status();
    return absl::IsDeadlineExceeded(status) ? status : absl::OkStatus();
  }

  bool can_buffer_replies() const override { return unread_bytes_ < kMaxUnreadBytes; }

 private:
  absl::StatusOr<v1::GetModelInfoResponse> GetModelInfo(std::chrono::seconds timeout) {
    const std::unique_ptr<grpc::ClientContext> context = server_.NewContext();
    context->set_deadline(std::chrono::system_clock::now() + timeout);
    v1::GetModelInfoResponse info;
    const absl::Status status = server_.Explain(stub_.GetModelInfo(context.get(), {}, &info));
    if (absl::IsDeadlineExceeded(status))
      return absl::DeadlineExceededError("the server does not answer");
    RETURN_IF_ERROR(status);
    return info;
  }

  ServerChannel server_;
  v1::InferenceService::Stub stub_{server_.channel()};
  const std::chrono::milliseconds load_timeout_;
  Shutdown& shutdown_;
  Model model_;
  int max_model_len_ = 0;
  std::atomic<int64_t> unread_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Runner>> MakeRemoteRunner(const ClientOptions& options,
                                                         std::chrono::milliseconds load_timeout,
                                                         Shutdown& shutdown) {
  ASSIGN_OR_RETURN(ServerChannel server, ServerChannel::Open(options));
  auto runner = std::make_unique<RemoteRunner>(std::move(server), load_timeout, shutdown);
  RETURN_IF_ERROR(runner->FetchModelInfo());
  return runner;
}

}  // namespace cistern
