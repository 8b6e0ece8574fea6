#include "scheduler/engine/workers/supervisor.h"

#include <pthread.h>

#include <algorithm>
#include <future>
#include <utility>

namespace cistern {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using BackendReports = RankConnections::BackendReports;
using Strings = RankConnections::Strings;

// A recovery gives up early after this many attempts have found another model or another release.
// Any other fault may be temporary, such as a volume that is not mounted.
constexpr int kMaxMismatches = 8;
constexpr milliseconds kFirstBackOff(100);
constexpr milliseconds kMaxBackOff(2000);

constexpr milliseconds kClockPeriod(100);
constexpr milliseconds kStartUpPoll(2);
constexpr seconds kRemoteAnswerTimeout(3);
constexpr seconds kMinListenTimeout(30);
constexpr seconds kStateTimeout(10);

// A process's sockets close a little before it can be reaped. One that is stuck in a GPU's driver
// outlives SIGKILL.
constexpr milliseconds kEndingDelay(20);
constexpr seconds kKillTimeout(10);

// A release can be waiting for a slow step, so its retries must outlast that step's own deadline.
constexpr int kReleaseTimeoutsPerStep = 2;

// A remote worker can be replaced by one on other hardware, which rounds in its own way.
void WarnOfChanges(const BackendReports& before, const BackendReports& now, Log& log) {
  for (size_t rank = 0; rank < now.size(); ++rank) {
    if (now[rank].description == before[rank].description) continue;
    log.Warning("a worker is back on other hardware, so a request may no longer give the same bits",
                {{"rank", static_cast<int64_t>(rank)},
                 {"was", before[rank].description},
                 {"backend", now[rank].description}});
  }
}

absl::Status Closing() { return absl::CancelledError("the server is shutting down"); }

double SecondsIn(std::chrono::duration<double> time) { return time.count(); }

}  // namespace

Supervisor::Supervisor(Options options, Log& log)
    : options_(std::move(options)),
      log_(log),
      weights_(options_.group.model_dir, options_.group.capacity.num_ranks),
      thread_([this] { Run(); }) {
  pthread_setname_np(thread_.native_handle(), "supervisor");
}

void Supervisor::Close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Supervisor::BeginEpoch(Reply<Epoch> on_begun, Reply<StepResult> on_result) {
  const std::scoped_lock lock(mutex_);
  next_epoch_ = {std::move(on_begun), std::move(on_result)};
  changed_.notify_one();
}

void Supervisor::EndEpoch(const absl::Status& cause) {
  const std::scoped_lock lock(mutex_);
  ending_ = cause;
  changed_.notify_one();
}

void Supervisor::Step(const StepPlan& plan) {
  {
    const std::scoped_lock lock(mutex_);
    if (num_steps_under_way_++ == 0) step_deadline_ = clock_.Now() + options_.group.step_timeout;
  }
  ranks_->Step(plan);
}

void Supervisor::SendMasks(const StepMasks& masks) { ranks_->SendMasks(masks); }

void Supervisor::FinishAndRelease(const Release& release, Done done) {
  ranks_->FinishAndRelease(release, options_.group.step_timeout / kReleaseTimeoutsPerStep,
                           std::move(done));
}

void Supervisor::GetState(Reply<std::vector<WorkerState>> reply) {
  ranks_->GetState(kStateTimeout, /*wait=*/false, std::move(reply));
}

void Supervisor::Sleep(Reply<int64_t> reply) { ranks_->Sleep(std::move(reply)); }

void Supervisor::Wake(Reply<int64_t> reply) { ranks_->Wake(std::move(reply)); }

std::string Supervisor::NameOf(size_t rank) const {
  if (is_remote()) return fmt::format("rank {} at {}", rank, options_.remote_addresses[rank]);
  return options_.group.capacity.num_ranks == 1 ? "the worker" : fmt::format("rank {}", rank);
}

void Supervisor::OnResult(absl::StatusOr<StepResult> result) {
  const std::scoped_lock lock(mutex_);
  step_deadline_.reset();
  // A step's time starts when the one before it has ended.
  if (result.ok() && --num_steps_under_way_ > 0) {
    step_deadline_ = clock_.Now() + options_.group.step_timeout;
  }
  if (on_result_ == nullptr) {
    failure_while_starting_ = result.status();
  } else if (result.ok()) {
    on_result_(std::move(result));
  } else {
    std::exchange(on_result_, nullptr)(std::move(result));
  }
}

void Supervisor::Run() {
  while (const std::optional<Listeners> listeners = AwaitBeginEpoch()) {
    if (const absl::Status started = StartWithBackOff(); !started.ok()) {
      listeners->on_begun(started);
      continue;
    }
    if (const absl::Status cause = WatchEpoch(*listeners); !cause.ok()) {
      log_.Warning("the workers failed", {{"epoch", static_cast<int64_t>(epoch_.value())},
                                          {"cause", MessageOf(WithEndings(cause))}});
    }
    LetGo();
  }
  processes_.clear();
}

std::optional<Supervisor::Listeners> Supervisor::AwaitBeginEpoch() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return closing_ || next_epoch_; });
  return closing_ ? std::nullopt : std::exchange(next_epoch_, std::nullopt);
}

// The first start waits for remote workers indefinitely, but does not retry any other failure.
absl::Status Supervisor::StartWithBackOff() {
  const Clock::time_point began = Now();
  std::string last_logged;
  int num_mismatches = 0;
  for (milliseconds back_off = kFirstBackOff;; back_off = std::min(2 * back_off, kMaxBackOff)) {
    absl::Status status = TryToStart();
    if (status.ok()) break;
    status = WithEndings(status);
    LetGo();
    RETURN_IF_ERROR(Pause(milliseconds(0)));

    const bool is_absent =
        is_remote() && (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status));
    if (!has_started_ && !is_absent) return WithContext(status, "cannot start");
    if (absl::IsDataLoss(status) || absl::IsUnimplemented(status)) ++num_mismatches;
    if (has_started_ &&
        (num_mismatches == kMaxMismatches || Now() - began >= options_.recovery_timeout)) {
      return WithContext(status, fmt::format("gave up restarting the workers after {:.1f} seconds",
                                             SecondsIn(Now() - began)));
    }
    if (std::exchange(last_logged, MessageOf(status)) != MessageOf(status)) {
      log_.Warning(is_absent ? "waiting for a worker" : "the workers could not be restarted",
                   {{"cause", last_logged}});
    }
    RETURN_IF_ERROR(Pause(back_off));
  }
  if (std::exchange(has_started_, true)) {
    log_.Info("the workers are back", {{"epoch", static_cast<int64_t>(epoch_.value())},
                                       {"seconds", SecondsIn(Now() - began)}});
  }
  return absl::OkStatus();
}

absl::Status Supervisor::TryToStart() {
  std::vector<RankAddress> addresses;
  if (!is_remote()) {
    ASSIGN_OR_RETURN(addresses, StartProcesses());
  }
  for (const std::string& address : options_.remote_addresses) {
    addresses.push_back({.target = address, .name = NameOf(addresses.size())});
  }
  ranks_ = std::make_unique<RankConnections>(addresses, options_.group, Epoch(epoch_.value() + 1));

  // Waits until every rank answers, before it changes any rank's state or takes an epoch number.
  RETURN_IF_ERROR(Await<std::vector<WorkerState>>([this](auto reply) {
                    ranks_->GetState(is_remote() ? kRemoteAnswerTimeout : kMinListenTimeout,
                                     /*wait=*/!is_remote(), std::move(reply));
                  }).status());
  ++epoch_;
  ranks_->Open(std::bind_front(&Supervisor::OnResult, this));
  ASSIGN_OR_RETURN(const Strings offers, LoadRanks());
  ASSIGN_OR_RETURN(const BackendReports backends, Await<BackendReports>([&](auto reply) {
                     ranks_->Connect(offers, std::move(reply));
                   }));
  if (has_started_) {
    WarnOfChanges(backends_, backends, log_);
  } else {
    options_.on_first_epoch(backends, weights_.model_digest());
  }
  backends_ = backends;
  return absl::OkStatus();
}

// Returns the ranks' offers, if they all have the right weights.
absl::StatusOr<Strings> Supervisor::LoadRanks() {
  using Ranks = std::vector<RankConnections::Initialized>;
  ASSIGN_OR_RETURN(const Ranks ranks, Await<Ranks>([this](auto reply) {
                     ranks_->Initialize(weights_.expected(), std::move(reply));
                   }));
  Strings offers;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const absl::Status checked =
        weights_.Check(rank, ranks[rank].load, [this] { return Pause(milliseconds(0)); });
    RETURN_IF_ERROR(WithContext(checked, NameOf(rank)));
    offers.push_back(ranks[rank].offer);
  }
  return offers;
}

absl::StatusOr<std::vector<RankAddress>> Supervisor::StartProcesses() {
  // The plan covers only one set of workers, so the old ones must be gone first.
  for (size_t rank = 0; rank < processes_.size(); ++rank) {
    if (processes_[rank]->child().WaitFor(kKillTimeout)) continue;
    return absl::InternalError(fmt::format("{} outlives SIGKILL", NameOf(rank)));
  }
  processes_.clear();

  const Capacity& capacity = options_.group.capacity;
  for (int rank = 0; rank < capacity.num_ranks; ++rank) {
    ASSIGN_OR_RETURN(auto process, WorkerProcess::Start(capacity.device, rank));
    processes_.push_back(std::move(process));
  }
  const Clock::time_point deadline =
      Now() + std::max<milliseconds>(options_.group.step_timeout, kMinListenTimeout);
  std::vector<RankAddress> addresses;
  for (const std::unique_ptr<WorkerProcess>& process : processes_) {
    const std::string name = NameOf(addresses.size());
    while (!process->TakeSocket()) {
      if (Now() > deadline) return absl::InternalError(name + " does not listen");
      RETURN_IF_ERROR(Pause(kStartUpPoll));
      if (process->child().Ending()) return absl::UnavailableError(name + " never listened");
    }
    addresses.push_back({.target = process->address(), .name = name});
  }
  return addresses;
}

// Makes one of the start-up calls, and waits for its reply unless a local worker exits first.
template <typename T>
absl::StatusOr<T> Supervisor::Await(const std::function<void(Reply<T>)>& call) {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<T>>>();
  std::future<absl::StatusOr<T>> reply = promise->get_future();
  call([promise](absl::StatusOr<T> result) { promise->set_value(std::move(result)); });
  while (reply.wait_for(10 * kStartUpPoll) != std::future_status::ready) {
    RETURN_IF_ERROR(Pause(milliseconds(0)));
    for (const std::unique_ptr<WorkerProcess>& process : processes_) {
      if (process->child().Ending()) return absl::UnavailableError("a process ended");
    }
  }
  return reply.get();
}

// Fails as soon as the supervisor is closing.
absl::Status Supervisor::Pause(milliseconds time) {
  std::unique_lock lock(mutex_);
  const Clock::time_point end = clock_.Now() + time;
  for (Clock::time_point now = clock_.Now(); !closing_ && now < end; now = clock_.Now()) {
    changed_.wait_for(lock, std::min<Clock::duration>(end - now, kClockPeriod));
  }
  return closing_ ? Closing() : absl::OkStatus();
}

Supervisor::Clock::time_point Supervisor::Now() {
  const std::scoped_lock lock(mutex_);
  return clock_.Now();
}

// Announces the epoch, and returns EndEpoch's cause, or OK on closing.
absl::Status Supervisor::WatchEpoch(const Listeners& listeners) {
  const milliseconds timeout = options_.group.step_timeout;
  std::unique_lock lock(mutex_);
  num_steps_under_way_ = 0;
  step_deadline_.reset();
  listeners.on_begun(epoch_);
  if (failure_while_starting_.ok()) {
    on_result_ = listeners.on_result;
  } else {
    listeners.on_result(failure_while_starting_);
  }
  while (!closing_ && !ending_) {
    changed_.wait_for(lock, std::min(timeout, kClockPeriod));
    const Clock::time_point now = clock_.Now();
    if (!step_deadline_ || now < *step_deadline_) continue;
    step_deadline_.reset();
    if (on_result_ == nullptr) continue;
    std::exchange(on_result_, nullptr)(absl::DeadlineExceededError(fmt::format(
        "a step took more than the --step-timeout of {:g} seconds", SecondsIn(timeout))));
  }
  on_result_ = nullptr;
  return std::exchange(ending_, std::nullopt).value_or(absl::OkStatus());
}

// Reports a local worker's death in place of the broken connection that it caused.
absl::Status Supervisor::WithEndings(const absl::Status& cause) {
  if (!absl::IsUnavailable(cause)) return cause;
  const Clock::time_point deadline = Clock::now() + kEndingDelay;
  while (!processes_.empty() && Clock::now() < deadline) {
    for (size_t rank = 0; rank < processes_.size(); ++rank) {
      ChildProcess& child = processes_[rank]->child();
      if (!child.WaitFor(milliseconds(1))) continue;
      return absl::UnavailableError(fmt::format("{} {}", NameOf(rank), *child.Ending()));
    }
  }
  return cause;
}

void Supervisor::LetGo() {
  for (const std::unique_ptr<WorkerProcess>& process : processes_) process->child().Kill();
  ranks_.reset();
  const std::scoped_lock lock(mutex_);
  failure_while_starting_ = absl::OkStatus();
  step_deadline_.reset();
}

}  // namespace cistern
