#include "scheduler/engine/step_loop.h"

#include <utility>
#include <vector>

namespace cistern {
namespace {

using Clock = LiveRequest::Clock;

constexpr int kMaxUnansweredCalls = 2048;

// A call can be lost while the connection lives, as when gRPC has used up its stream ids. Each
// try lasts half of a step's timeout, and together they must outlast the steps that are under way.
constexpr int kReleaseTries = 2 * (kMaxStepsUnderWay + 1);

}  // namespace

StepLoop::StepLoop(Options options, WorkerGroup& workers, RequestMemory& memory, Metrics& metrics)
    : options_(std::move(options)),
      workers_(workers),
      memory_(memory),
      metrics_(metrics),
      gate_(options_.max_queued_requests),
      charger_(memory, [this] { RequestAdvance(); }),
      scheduler_(options_.capacity, Epoch(1), options_.cache),
      masks_(options_.grammars, options_.mask_patience, scheduler_, metrics, LoopForMasks()),
      sleep_(gate_, options_.capacity.device, options_.read_headroom_bytes) {
  metrics_.SetStatus(SchedulerStatus(), 0);
}

void StepLoop::Start() {
  Post([this] {
    masks_.Start();
    BeginEpoch();
  });
}

void StepLoop::RefuseRequests() {
  gate_.Close();
  RequestAdvance();  // To refresh the metrics.
}

void StepLoop::Stop(const absl::Status& reason) {
  Post([this, reason] { Halt(reason); });
  events_.Stop();
}

bool StepLoop::Post(std::function<void()> event) {
  return events_.Post([this, event = std::move(event)] {
    event();
    Advance();
  });
}

MaskSupply::Loop StepLoop::LoopForMasks() {
  return {
      .post =
          [this](std::function<void()> event) {
            Post([this, event = std::move(event)] {
              if (halted_.ok()) event();
            });
          },
      .wake_at = [this](Clock::time_point time) { events_.SetAlarm(time, [this] { Advance(); }); },
      .confirm = [this](RequestId id) { requests_.at(id).Confirm(); },
      .end = [this](RequestId id, const absl::Status& ending) { End(id, ending); }};
}

template <typename T>
void StepLoop::Ask(Reply<T> reply, std::function<void(Reply<T>)> event) {
  const Reply<T> answer = [this, reply = std::move(reply)](absl::StatusOr<T> result) {
    --num_unanswered_;
    reply(std::move(result));
  };
  if (++num_unanswered_ > kMaxUnansweredCalls) {
    answer(absl::ResourceExhaustedError("too many admin calls are waiting: try again shortly"));
    return;
  }
  const bool posted = Post(
      [this, answer, event = std::move(event)] { halted_.ok() ? event(answer) : answer(halted_); });
  if (!posted) answer(gate_.Refusal());
}

template <typename Result, typename Event>
std::function<void(Result)> StepLoop::InThisEpoch(Event event) {
  return [this, event = std::move(event), num_ended = num_epochs_ended_](Result result) {
    Post([=, this, result = std::move(result)] {
      if (num_ended == num_epochs_ended_ && halted_.ok()) event(result);
    });
  };
}

absl::StatusOr<Generation> StepLoop::Enqueue(ValidRequest request, ReplySize reply,
                                             Generation::Listener listener) {
  if (!gate_.lets_in()) return gate_.Refusal();
  ASSIGN_OR_RETURN(RequestCharge charge, charger_.ChargeFor(RequestState::SizeOf(request, reply)));
  ASSIGN_OR_RETURN(const RequestId id, gate_.Enter());

  RequestState::Controls controls{
      .cancel = [this, id](const absl::Status& reason) { Post([=, this] { End(id, reason); }); },
      .resume =
          [this, id](int choice) {
            Post([this, id, choice] {
              if (requests_.contains(id)) requests_.at(id).Resume(choice);
            });
          }};
  const auto state = std::make_shared<RequestState>(std::move(request), std::move(charge),
                                                    std::move(listener), std::move(controls));
  const bool posted = Post([this, id, state, now = Clock::now()] {
    requests_.try_emplace(id, id, state, now, scheduler_, metrics_);
    halted_.ok() ? masks_.Add(id, state->request()) : End(id, halted_);
  });
  if (!posted) return gate_.Refusal();
  return Generation(state);
}

void StepLoop::Advance() {
  if (halted_.ok() && workers_are_ == Workers::kUp) {
    GrowRequests();
    // Planning can preempt, so the release is taken after it; but it is sent first, as a worker
    // can act on it while the step runs.
    for (bool more = true; more;) {
      SendMasks();
      const StepPlan* plan = scheduler_.Plan();
      if (const std::optional<Release> release = scheduler_.TakeRelease()) {
        SendRelease(*release, kReleaseTries);
      }
      more = plan != nullptr;
      if (more) SendStep(*plan);
    }
    if (const auto order = sleep_.NextOrder(scheduler_.drained())) SendOrder(*order);
    AskWorkersForState();
  } else if (halted_.ok()) {
    const bool is_due = workers_are_ == Workers::kDown && num_epochs_ended_ > 0;
    if (sleep_.MayRestartWorkers() && is_due) BeginEpoch();
    AnswerStatus(SchedulerStatus(), status_waiters_.size());
  }
  metrics_.SetStatus(SchedulerStatus(), scheduler_.num_preemptions());
}

// The oldest go first. A request that gets its memory at once misses no step.
void StepLoop::GrowRequests() {
  std::erase_if(needing_memory_, [this](RequestId id) { return requests_.at(id).TryGrow(); });
}

void StepLoop::SendMasks() {
  if (const std::optional<StepMasks> masks = masks_.TakeMasks()) workers_.SendMasks(*masks);
}

void StepLoop::SendRelease(const Release& release, int num_tries_left) {
  const Clock::time_point sent_at = Clock::now();
  workers_.FinishAndRelease(release, InThisEpoch<absl::Status>([=, this](const auto& status) {
                              if (status.ok()) {
                                scheduler_.Acknowledge(release);
                                metrics_.ObserveRelease(Clock::now() - sent_at);
                              } else if (num_tries_left > 1) {
                                SendRelease(release, num_tries_left - 1);
                              } else {
                                EndEpoch(WithContext(status, "FinishAndRelease"));
                              }
                            }));
}

void StepLoop::SendStep(const StepPlan& plan) {
  workers_.Step(plan);
  metrics_.CountStep();
  const Clock::time_point now = Clock::now();
  for (const Started& started : scheduler_.started()) {
    LiveRequest& request = requests_.at(started.choice.request);
    if (!request.started()) gate_.LeaveQueue();
    request.OnStarted(started, now);
  }
}

void StepLoop::SendOrder(SleepControl::Order order) {
  const auto on_done = InThisEpoch<absl::StatusOr<int64_t>>([=, this](const auto& bytes) {
    // If a rank never answered, the order is sent again in the next epoch.
    const bool lost = absl::IsUnavailable(bytes.status());
    if (!lost) sleep_.OnOrderDone(order, bytes);
    // A worker that fails to wake stays asleep. One that fails to sleep is in an unknown state.
    if (lost || (!bytes.ok() && order == SleepControl::Order::kSleep)) EndEpoch(bytes.status());
  });
  if (order == SleepControl::Order::kSleep) {
    scheduler_.FlushCache();
    workers_.Sleep(on_done);
  } else {
    workers_.Wake(on_done);
  }
}

void StepLoop::OnStepResult(const absl::StatusOr<StepResult>& result) {
  if (!result.ok()) {
    EndEpoch(result.status());
    return;
  }
  const absl::StatusOr<std::vector<StepProgress>> all_progress = scheduler_.Apply(*result);
  if (!all_progress.ok()) {
    EndEpoch(all_progress.status());
    return;
  }
  masks_.OnProgress(*all_progress);

  const Clock::time_point now = Clock::now();
  for (const StepProgress& progress : *all_progress) {
    metrics_.CountComputed(progress.num_computed_tokens);
    const RequestId id = progress.choice.request;
    const auto found = requests_.find(id);
    if (found == requests_.end()) continue;  // Another of its choices failed in this step.
    if (progress.ending == Ending::kNotFinite) {
      End(id, absl::InternalError("the model's logits for this request are not finite"));
      continue;
    }
    found->second.OnProgress(progress, now);
    if (found->second.needs_memory()) needing_memory_.insert(id);
    if (found->second.finished()) End(id, absl::OkStatus());
  }
}

// The one exit: stop, length, abort, cancel, disconnect, deadline, error and shutdown all end here.
void StepLoop::End(RequestId id, const absl::Status& ending) {
  const auto node = requests_.extract(id);
  if (!node) return;
  needing_memory_.erase(id);
  masks_.Remove(id);
  if (!node.mapped().started()) gate_.LeaveQueue();
  node.mapped().End(ending);
}

void StepLoop::Abort(KeyId key, std::string request_id, Reply<int> reply) {
  Ask<int>(std::move(reply),
           [this, key, request_id = std::move(request_id)](const Reply<int>& answer) {
             std::vector<RequestId> matches;
             for (const auto& [id, live] : requests_) {
               if (live.request().key() == key && live.request().id() == request_id)
                 matches.push_back(id);
             }
             for (const RequestId id : matches) {
               requests_.at(id).Abort();
               End(id, absl::OkStatus());
             }
             answer(static_cast<int>(matches.size()));
           });
}

void StepLoop::BeginEpoch() {
  workers_are_ = Workers::kStarting;
  workers_.BeginEpoch(
      InThisEpoch<absl::StatusOr<Epoch>>([this](const auto& epoch) { OnEpochBegun(epoch); }),
      InThisEpoch<absl::StatusOr<StepResult>>(
          [this](const auto& result) { OnStepResult(result); }));
}

void StepLoop::OnEpochBegun(const absl::StatusOr<Epoch>& epoch) {
  if (!epoch.ok()) {
    const absl::Status failure = absl::UnavailableError(epoch.status().message());
    options_.on_failure(failure);
    Halt(failure);
    return;
  }
  workers_are_ = Workers::kUp;
  scheduler_.BeginEpoch(*epoch);
  gate_.SetRecovering(false);
  if (gate_.mode() == ServerState::kStarting) gate_.SetMode(ServerState::kServing);
}

void StepLoop::EndEpoch(const absl::Status& cause) {
  gate_.SetRecovering(true);
  workers_are_ = Workers::kDown;
  ++num_epochs_ended_;
  workers_.EndEpoch(cause);
  metrics_.CountRestart();
  sleep_.OnWorkersLost();
  asking_workers_ = false;
  for (const ChoiceId guilty : scheduler_.EndEpoch()) {
    End(guilty.request,
        absl::InternalError(
            fmt::format("the workers failed each time that they ran this request, even alone: {}",
                        MessageOf(cause))));
  }
}

void StepLoop::Halt(const absl::Status& reason) {
  halted_ = reason;
  gate_.SetMode(ServerState::kDraining);
  while (!requests_.empty()) End(requests_.begin()->first, reason);
  sleep_.FailAll(reason);
  AnswerStatus(reason, status_waiters_.size());
}

ServerStatus StepLoop::SchedulerStatus() const {
  const int num_running = scheduler_.CountRunningRequests();
  return {.state = gate_.state(),
          .epoch = scheduler_.epoch(),
          .num_steps = scheduler_.num_steps(),
          .num_requests_running = num_running,
          .num_requests_waiting = static_cast<int>(requests_.size()) - num_running,
          .blocks = scheduler_.blocks(),
          .request_memory_total_bytes = memory_.total_bytes(),
          .request_memory_used_bytes = memory_.used_bytes(),
          .grammars = masks_.state()};
}

void StepLoop::GetStatus(Reply<ServerStatus> reply) {
  Ask<ServerStatus>(std::move(reply), [this](const Reply<ServerStatus>& answer) {
    status_waiters_.push_back(answer);
  });
}

// Only one GetState is sent at a time, and it answers all the callers who were waiting when it was
// sent. So no answer is older than its call, and many callers cannot overload the workers.
void StepLoop::AskWorkersForState() {
  if (asking_workers_ || status_waiters_.empty()) return;
  asking_workers_ = true;
  workers_.GetState(InThisEpoch<absl::StatusOr<std::vector<WorkerState>>>(
      [this, num_waiters = status_waiters_.size(), own = SchedulerStatus()](const auto& workers) {
        asking_workers_ = false;
        if (workers.ok()) {
          metrics_.SetWorkers(*workers);
          ServerStatus status = own;
          status.workers = *workers;
          AnswerStatus(status, num_waiters);
        } else if (absl::IsDeadlineExceeded(workers.status())) {
          AnswerStatus(absl::UnavailableError(fmt::format("a worker does not answer: {}",
                                                          MessageOf(workers.status()))),
                       num_waiters);
        } else {
          EndEpoch(workers.status());
        }
      }));
}

void StepLoop::AnswerStatus(const absl::StatusOr<ServerStatus>& status, size_t num_waiters) {
  for (size_t i = 0; i < num_waiters; ++i) status_waiters_[i](status);
  status_waiters_.erase(status_waiters_.begin(), status_waiters_.begin() + num_waiters);
}

void StepLoop::FlushCache(Reply<Flushed> reply) {
  Ask<Flushed>(std::move(reply), [this](const Reply<Flushed>& answer) {
    answer(Flushed{.num_blocks = scheduler_.FlushCache()});
  });
}

Engine::Hold StepLoop::BeginSleep(Reply<int64_t> reply) {
  Hold hold(nullptr, [this](void*) { RequestAdvance(); });
  Ask<int64_t>(std::move(reply),
               [this, caller = std::weak_ptr(hold)](const Reply<int64_t>& answer) {
                 sleep_.Queue({ServerState::kAsleep, answer, caller});
               });
  return hold;
}

void StepLoop::Wake(Reply<int64_t> reply) {
  Ask<int64_t>(std::move(reply), [this](const Reply<int64_t>& answer) {
    sleep_.Queue({ServerState::kServing, answer});
  });
}

}  // namespace cistern
