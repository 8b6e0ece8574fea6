#include "scheduler/engine/workers/rank_connections.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <numeric>
#include <optional>
#include <utility>

#include "cistern/worker/v1/worker.grpc.pb.h"
#include "common/rpc/grpc_lifetime.h"
#include "common/rpc/grpc_status.h"
#include "common/rpc/worker_address.h"
#include "common/rpc/worker_codec.h"
#include "scheduler/engine/workers/call_queue.h"
#include "scheduler/engine/workers/step_agreement.h"

namespace cistern {
namespace {

namespace pb = worker::v1;
using Stub = pb::WorkerService::Stub;
using std::chrono::milliseconds;

constexpr milliseconds kMaxPingPeriod(5000);

// The scheduler's own deadline normally fires first. This one is a fallback in the ranks, and it
// also bounds connecting and warming up.
constexpr milliseconds kMinCollectiveTimeout(60000);

std::shared_ptr<grpc::Channel> MakeChannel(const std::string& target,
                                           const GroupSettings& settings) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);  // These probes would double a step's messages.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Never reuse an old epoch's connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS,
                   std::clamp(settings.step_timeout / 2, milliseconds(1), kMaxPingPeriod).count());
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, settings.step_timeout.count());
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);

  KeepGrpcUntilExit();
  const WorkerCredentials& credentials = settings.credentials;
  return grpc::CreateCustomChannel(
      target,
      credentials.uses_tls() ? grpc::SslCredentials({.pem_root_certs = credentials.peer_ca,
                                                     .pem_private_key = credentials.key,
                                                     .pem_cert_chain = credentials.certificate})
                             : grpc::InsecureChannelCredentials(),
      arguments);
}

struct Limits {
  std::optional<milliseconds> timeout;
  bool wait_for_ready = false;
};

// One rank's Step stream. Completions run on the queue's thread.
class StepStream {
 public:
  StepStream(Stub& stub, grpc::ClientContext& context, CallQueue& queue,
             WorkerGroup::Reply<StepResult> on_result)
      : queue_(queue),
        on_result_(std::move(on_result)),
        stream_(stub.PrepareAsyncStep(&context, queue.get())) {
    stream_->StartCall(queue_.Tag([this](bool) {
      Read();
      OnWritten();
    }));
  }

  void Write(const pb::StepRequest& request) {
    std::unique_lock lock(mutex_);
    if (std::exchange(writing_, true)) {
      unwritten_.push_back(request);
      return;
    }
    lock.unlock();
    StartWrite(request);
  }

 private:
  // A write that fails also fails the read, which reports it.
  void StartWrite(const pb::StepRequest& request) {
    stream_->Write(request, queue_.Tag([this](bool ok) {
      if (ok) OnWritten();
    }));
  }

  void OnWritten() {
    std::unique_lock lock(mutex_);
    writing_ = !unwritten_.empty();
    if (!writing_) return;
    const pb::StepRequest request = std::move(unwritten_.front());
    unwritten_.pop_front();
    lock.unlock();
    StartWrite(request);
  }

  void Read() {
    stream_->Read(&response_, queue_.Tag([this](bool ok) {
      if (!ok) {
        ReportEnd();
        return;
      }
      StepResult result;
      const absl::Status decoded = FromProto(response_, result);
      if (!decoded.ok()) {
        on_result_(decoded);
        return;
      }
      on_result_(std::move(result));
      Read();
    }));
  }

  void ReportEnd() {
    stream_->Finish(&status_, queue_.Tag([this](bool) {
      on_result_(status_.ok() ? absl::UnavailableError("it ended its stream")
                              : FromGrpcStatus(status_));
    }));
  }

  CallQueue& queue_;
  WorkerGroup::Reply<StepResult> on_result_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<pb::StepRequest, pb::StepResponse>> stream_;
  pb::StepResponse response_;
  grpc::Status status_;

  std::mutex mutex_;
  bool writing_ = true;  // Starting the stream counts as a write, and only one may be under way.
  std::deque<pb::StepRequest> unwritten_;
};

WorkerGroup::Reply<std::vector<int64_t>> Summing(WorkerGroup::Reply<int64_t> reply) {
  return [reply = std::move(reply)](const absl::StatusOr<std::vector<int64_t>>& parts) {
    parts.ok() ? reply(std::reduce(parts->begin(), parts->end())) : reply(parts.status());
  };
}

}  // namespace

class RankConnections::Calls {
 public:
  template <typename Request, typename Response>
  using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*)(
      grpc::ClientContext*, const Request&, grpc::CompletionQueue*);

  Calls(const std::vector<RankAddress>& addresses, const GroupSettings& settings)
      : addresses_(addresses), settings_(settings), results_(addresses.size()) {
    for (const RankAddress& address : addresses) {
      stubs_.push_back(pb::WorkerService::NewStub(MakeChannel(address.target, settings)));
    }
  }
  ~Calls() { queue_.Close(); }

  const std::string& target(size_t rank) const { return addresses_[rank].target; }

  // Sends `request_for(rank)` to each rank, and replies with `read(response)` of each.
  template <typename Request, typename Response, typename T>
  void ToAll(Method<Request, Response> method, const auto& request_for, const auto& read,
             Reply<std::vector<T>> reply, Limits limits = {}) {
    struct Gathering {
      std::vector<T> answers;
      size_t num_missing;
      Reply<std::vector<T>> reply;  // Empty once it has been called.
    };
    const auto all = std::make_shared<Gathering>(
        Gathering{std::vector<T>(stubs_.size()), stubs_.size(), std::move(reply)});
    for (size_t rank = 0; rank < stubs_.size(); ++rank) {
      const auto outcome = std::make_shared<std::pair<grpc::Status, Response>>();
      const CallQueue::Context context = AddContext(limits);
      const auto on_answer = [=, this](bool) {
        queue_.RemoveContext(context);
        if (all->reply == nullptr) return;
        if (!outcome->first.ok()) {
          std::exchange(all->reply, nullptr)(Named(rank, FromGrpcStatus(outcome->first)));
          return;
        }
        all->answers[rank] = read(outcome->second);
        if (--all->num_missing == 0) all->reply(std::move(all->answers));
      };
      ((*stubs_[rank]).*method)(&*context, request_for(rank), queue_.get())
          ->Finish(&outcome->second, &outcome->first, queue_.Tag(on_answer));
    }
  }

  void Open(Epoch epoch, Reply<StepResult> on_result) {
    on_result_ = std::move(on_result);
    for (size_t rank = 0; rank < stubs_.size(); ++rank) {
      const CallQueue::Context context = AddContext({});
      context->AddMetadata(kEpochHeader, std::to_string(epoch.value()));
      streams_.emplace_back(*stubs_[rank], *context, queue_,
                            std::bind_front(&Calls::OnResult, this, rank));
    }
  }

  void Write(const pb::StepRequest& request) {
    for (StepStream& stream : streams_) stream.Write(request);
  }

 private:
  CallQueue::Context AddContext(const Limits& limits) {
    const CallQueue::Context context = queue_.AddContext();
    context->AddMetadata(kSchedulerHeader, settings_.scheduler_id);
    if (const std::string& token = settings_.credentials.token; !token.empty()) {
      context->AddMetadata(kTokenHeader, token);
    }
    context->set_wait_for_ready(limits.wait_for_ready);
    if (limits.timeout) context->set_deadline(std::chrono::system_clock::now() + *limits.timeout);
    return context;
  }

  absl::Status Named(size_t rank, const absl::Status& status) const {
    const std::string& name = addresses_[rank].name;
    return name.empty() ? status : WithContext(status, name);
  }

  void OnResult(size_t rank, absl::StatusOr<StepResult> result) {
    if (on_result_ == nullptr) return;
    if (!result.ok()) {
      std::exchange(on_result_, nullptr)(Named(rank, result.status()));
      return;
    }
    results_[rank].push_back(*std::move(result));
    if (std::ranges::any_of(results_, &std::deque<StepResult>::empty)) return;
    StepResult first = std::move(results_.front().front());
    for (size_t other = 1; other < results_.size(); ++other) {
      if (Agree(first, results_[other].front())) continue;
      std::exchange(on_result_,
                    nullptr)(Named(other, absl::InternalError("its tokens differ from rank 0's")));
      return;
    }
    for (std::deque<StepResult>& results : results_) results.pop_front();
    on_result_(std::move(first));
  }

  const std::vector<RankAddress> addresses_;
  const GroupSettings& settings_;
  std::vector<std::unique_ptr<Stub>> stubs_;
  CallQueue queue_;
  std::deque<StepStream> streams_;

  // Only for the queue's thread, once the streams are open.
  Reply<StepResult> on_result_;
  std::vector<std::deque<StepResult>> results_;  // By rank. One can be a step ahead of another.
};

RankConnections::RankConnections(const std::vector<RankAddress>& addresses,
                                 const GroupSettings& settings, Epoch epoch)
    : settings_(settings), epoch_(epoch), calls_(std::make_unique<Calls>(addresses, settings)) {}

RankConnections::~RankConnections() = default;

void RankConnections::GetState(milliseconds timeout, bool wait,
                               Reply<std::vector<WorkerState>> reply) {
  const auto read = [](const pb::GetStateResponse& response) {
    WorkerState state;
    FromProto(response, state);
    return state;
  };
  calls_->ToAll(&Stub::AsyncGetState, [](size_t) { return pb::GetStateRequest(); }, read,
                std::move(reply), {.timeout = timeout, .wait_for_ready = wait});
}

void RankConnections::Open(Reply<StepResult> on_result) {
  calls_->Open(epoch_, std::move(on_result));
}

void RankConnections::Initialize(std::span<const std::optional<WeightDigest>> expected_by_rank,
                                 Reply<std::vector<Initialized>> reply) {
  const auto request_for = [&](size_t rank) {
    pb::InitializeRequest request;
    request.set_protocol_version(kWorkerProtocolVersion);
    request.set_epoch(epoch_.value());
    request.set_model_dir(settings_.model_dir);
    request.set_fallback_model_dir(settings_.fallback_model_dir);
    request.set_model_fingerprint(settings_.model_fingerprint);
    if (const std::optional<WeightDigest>& expected = expected_by_rank[rank]) {
      ToProto(*expected, *request.mutable_expected_digest());
    }
    ToProto(settings_.capacity, *request.mutable_capacity());
    request.set_choose_threads(settings_.workers_choose_threads);
    request.set_rank(static_cast<int>(rank));
    request.set_host(HostOf(calls_->target(rank)).value_or(""));
    request.set_timeout_ms(std::max(settings_.step_timeout, kMinCollectiveTimeout).count());
    request.set_step_timeout_ms(settings_.step_timeout.count());
    return request;
  };
  const auto read = [](const pb::InitializeResponse& response) {
    Initialized rank{.offer = response.offer(), .load = {.files_stamp = response.files_stamp()}};
    FromProto(response.digest(), rank.load.digest);
    return rank;
  };
  calls_->ToAll(&Stub::AsyncInitialize, request_for, read, std::move(reply));
}

void RankConnections::Connect(const Strings& offers, Reply<BackendReports> backends) {
  pb::ConnectRequest request;
  request.set_epoch(epoch_.value());
  for (const std::string& offer : offers) request.add_offers(offer);
  calls_->ToAll(
      &Stub::AsyncConnect, [&](size_t) { return request; },
      [](const auto& response) {
        return BackendReport{response.backend(), response.warning(), response.memory()};
      },
      std::move(backends));
}

void RankConnections::Step(const StepPlan& plan) {
  pb::StepRequest request;
  ToProto(plan, request);
  calls_->Write(request);
}

void RankConnections::SendMasks(const StepMasks& masks) {
  pb::StepRequest request;
  ToProto(masks, *request.mutable_masks());
  calls_->Write(request);
}

void RankConnections::FinishAndRelease(const Release& release, milliseconds timeout,
                                       WorkerGroup::Done done) {
  pb::FinishAndReleaseRequest request;
  ToProto(release, request);
  using Nothing = pb::FinishAndReleaseResponse;
  calls_->ToAll(&Stub::AsyncFinishAndRelease, [&](size_t) { return request; }, std::identity(),
                Reply<std::vector<Nothing>>(
                    [done = std::move(done)](const auto& all) { done(all.status()); }),
                {.timeout = timeout});
}

void RankConnections::Sleep(Reply<int64_t> reply) {
  pb::SleepRequest request;
  request.set_epoch(epoch_.value());
  calls_->ToAll(
      &Stub::AsyncSleep, [&](size_t) { return request; },
      [](const auto& response) { return response.freed_bytes(); }, Summing(std::move(reply)));
}

void RankConnections::Wake(Reply<int64_t> reply) {
  pb::WakeRequest request;
  request.set_epoch(epoch_.value());
  calls_->ToAll(
      &Stub::AsyncWake, [&](size_t) { return request; },
      [](const auto& response) { return response.taken_bytes(); }, Summing(std::move(reply)));
}

}  // namespace cistern
