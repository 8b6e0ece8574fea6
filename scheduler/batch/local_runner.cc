#include "scheduler/batch/local_runner.h"

#include <chrono>
#include <future>
#include <utility>

#include "scheduler/api/batch_request.h"

namespace cistern {
namespace {

constexpr std::chrono::seconds kReleaseTimeout(30);
constexpr std::chrono::milliseconds kReleasePoll(2);

class LocalAttempt final : public Attempt {
 public:
  LocalAttempt(const ServedModel& model, Accepted accepted) : reply_(model, std::move(accepted)) {}

  absl::StatusOr<Answer> TakeAnswer() override {
    absl::Status ending = *reply_.ending();
    if (ending.ok()) return Answer{.usage = reply_.usage()};
    if (IsRetryable(ending)) return ending;
    return Answer{.error = ToHttpError(ending)};
  }

  absl::StatusOr<std::string> NextPiece() override { return reply_.NextPiece(); }

 private:
  BatchReply reply_;
};

class LocalRunner final : public Runner {
 public:
  LocalRunner(std::unique_ptr<HostedModel> hosted, Shutdown& shutdown)
      : hosted_(std::move(hosted)),
        services_(hosted_->services()),
        shutdown_(shutdown),
        model_{.name = services_.model.name,
               .fingerprint = services_.model.fingerprint,
               .has_chat_template = services_.model.chat_template != nullptr,
               .max_request_bytes = services_.limits.max_request_bytes,
               .max_num_seqs = services_.capacity.max_num_seqs} {}

  const Model& model() const override { return model_; }

  absl::Status Begin() override {
    if (const std::optional<absl::Status> reason = hosted_->Start()) return AsInterruption(*reason);
    model_.identity = services_.identity.Get().value_or("");
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Attempt>> Start(std::string_view url, std::string_view body,
                                                 std::function<void()> on_end) override {
    ASSIGN_OR_RETURN(ParsedRequest request, ParseBatchRequest(services_, url, body));
    ASSIGN_OR_RETURN(Accepted accepted,
                     Accept(services_, std::move(request), std::ssize(body), std::move(on_end)));
    return std::make_unique<LocalAttempt>(services_.model, std::move(accepted));
  }

  // Stopping the workers would hide a leak, so they are first asked what they still hold.
  absl::StatusOr<std::string> Finish() override {
    const auto deadline = std::chrono::steady_clock::now() + kReleaseTimeout;
    while (true) {
      const absl::StatusOr<ServerStatus> status = AskForStatus();
      int num_sequences = 0;
      int num_blocks = 0;
      for (const WorkerState& worker : status.value_or(ServerStatus()).workers) {
        num_sequences += worker.num_sequences;
        num_blocks += worker.num_blocks_held;
      }
      std::string report =
          fmt::format("The workers hold {} sequences and {} blocks.", num_sequences, num_blocks);
      const bool answered = status.ok() && !status->workers.empty();
      if (answered && num_sequences == 0 && num_blocks == 0) return report;
      if (shutdown_.WaitFor(kReleasePoll) || std::chrono::steady_clock::now() >= deadline) {
        if (answered) return absl::InternalError("every row is written, but: " + report);
        return "The workers did not say what they hold.";
      }
    }
  }

 private:
  absl::StatusOr<ServerStatus> AskForStatus() const {
    const auto answer = std::make_shared<std::promise<absl::StatusOr<ServerStatus>>>();
    auto future = answer->get_future();
    services_.engine.GetStatus([answer](auto status) { answer->set_value(std::move(status)); });
    return future.get();
  }

  std::unique_ptr<HostedModel> hosted_;
  const Services& services_;
  Shutdown& shutdown_;
  Model model_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Runner>> MakeLocalRunner(const HostFlags& flags,
                                                        const PlannedModel& model,
                                                        Shutdown& shutdown, Log& log) {
  ASSIGN_OR_RETURN(std::unique_ptr<HostedModel> hosted,
                   HostedModel::Create(flags, model, shutdown, log));
  return std::make_unique<LocalRunner>(std::move(hosted), shutdown);
}

}  // namespace cistern
