#include "scheduler/batch/job.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "common/units.h"
#include "scheduler/api/batch_request.h"
#include "scheduler/batch/output/row_writer.h"

namespace cistern {
namespace {

using Clock = Throttle::Clock;

constexpr std::chrono::milliseconds kTickPeriod(25);

// Silence or refusals are normal for this long. After that the job probes the server, and says that
// it is retrying.
constexpr std::chrono::seconds kGracePeriod(2);

// A job accepts no connections, so it can use all the memory that the plan has for request bodies:
// 3.5 times the largest. The reader needs 2 of those, for a row's text and the body made from it.
int64_t WindowBytes(const Runner::Model& model) {
  return std::max(model.max_request_bytes * 3 / 2, kMiB);
}

// Enough rows to fill a step, and as many again so that the engine never waits for the job's loop.
int MaxRunning(const Runner::Model& model) { return 2 * std::max(model.max_num_seqs, 1); }

}  // namespace

Job::Job(Options options, RowReader& rows, Runner& runner, OutputFile& output,
         ProgressMeter& progress, SuccessHistory& successes)
    : options_(std::move(options)),
      rows_(rows),
      runner_(runner),
      output_(output),
      progress_(progress),
      successes_(successes),
      inbox_(std::make_shared<JobInbox>(WindowBytes(runner.model()))),
      throttle_(MaxRunning(runner.model())) {}

absl::Status Job::Run() {
  const std::jthread reader([this](const std::stop_token& stop) { ReadRows(stop); });
  absl::Status status = Loop();
  window_.clear();
  status.Update(output_.Sync());
  return status;
}

void Job::ReadRows(const std::stop_token& stop) {
  const std::function<bool()> should_stop = [&stop] { return stop.stop_requested(); };
  while (!should_stop()) {
    absl::StatusOr<std::optional<Row>> row = rows_.Next(options_.defaults, should_stop);
    if (!row.ok() || !*row) {
      inbox_->EndInput(row.status());
      return;
    }
    inbox_->AddRow(**std::move(row), stop);
  }
}

absl::Status Job::Loop() {
  while (!input_end_ || !window_.empty()) {
    JobInbox::Events events = inbox_->Take(kTickPeriod);
    if (events.input_end) input_end_ = events.input_end;
    if (window_.empty() || !events.ended.empty()) last_response_at_ = Clock::now();
    for (Row& row : events.rows) Admit(std::move(row));
    absl::Status status = options_.check_stop();
    for (const int64_t row_number : events.ended) {
      Slot& slot = SlotOf(row_number);
      status.Update(RecordAnswer(slot, slot.attempt->TakeAnswer()));
    }
    if (status.ok()) status = StartRows();
    RETURN_IF_ERROR(WriteAnsweredRows());
    RETURN_IF_ERROR(status);
    RETURN_IF_ERROR(ProbeIfSilent());
    progress_.ShowIfDue();
  }
  return *input_end_;
}

void Job::Admit(Row row) {
  const bool is_answered = row.error.has_value();
  if (!is_answered) unstarted_.insert(row.number);
  const int64_t bytes = JobInbox::BytesOf(row);
  window_.push_back({.row = std::move(row), .charged_bytes = bytes, .is_answered = is_answered});
}

// Starts rows in order, and stops at the first that is refused. A later row's reply cannot be
// written before that row's, so it could hold for ever the memory that the refused row needs.
absl::Status Job::StartRows() {
  while (!unstarted_.empty() && throttle_.MayStart(Clock::now())) {
    const int64_t number = *unstarted_.begin();
    if (number > last_started_ && !runner_.can_buffer_replies()) break;
    last_started_ = std::max(last_started_, number);
    unstarted_.erase(number);
    throttle_.OnStart();
    Slot& slot = SlotOf(number);
    absl::StatusOr<std::unique_ptr<Attempt>> attempt = runner_.Start(
        slot.row.url, slot.row.body, [inbox = inbox_, number] { inbox->EndAttempt(number); });
    if (attempt.ok()) {
      slot.attempt = *std::move(attempt);
    } else if (IsRetryable(attempt.status())) {
      return RetryLater(slot, attempt.status());
    } else {
      RETURN_IF_ERROR(RecordAnswer(slot, Attempt::Answer{.error = ToHttpError(attempt.status())}));
    }
  }
  return absl::OkStatus();
}

absl::Status Job::RecordAnswer(Slot& slot, absl::StatusOr<Attempt::Answer> answer) {
  if (!answer.ok()) {
    return IsRetryable(answer.status()) ? RetryLater(slot, answer.status()) : answer.status();
  }
  throttle_.OnAnswer();
  has_reported_retrying_ = false;
  slot.is_answered = true;
  slot.usage = answer->usage;
  slot.row.error = std::move(answer->error);
  if (slot.row.error) slot.attempt.reset();
  std::string().swap(slot.row.body);
  const int64_t bytes = JobInbox::BytesOf(slot.row);
  inbox_->Release(std::exchange(slot.charged_bytes, bytes) - bytes);
  return absl::OkStatus();
}

absl::Status Job::RetryLater(Slot& slot, const absl::Status& refusal) {
  slot.attempt.reset();
  unstarted_.insert(slot.row.number);
  const Clock::time_point now = Clock::now();
  throttle_.OnRefusal(now);
  return CheckRetryTimeout(refusal, now - throttle_.stuck_since().value_or(now));
}

// Calls to a frozen or unreachable server hang instead of failing, so silence needs its own check.
absl::Status Job::ProbeIfSilent() {
  if (Clock::now() - last_response_at_ < kGracePeriod) return absl::OkStatus();
  const absl::Status silence = runner_.Probe();
  if (!silence.ok()) return CheckRetryTimeout(silence, Clock::now() - last_response_at_);
  last_response_at_ = Clock::now();
  return absl::OkStatus();
}

absl::Status Job::CheckRetryTimeout(const absl::Status& failure, Clock::duration lasted) {
  if (lasted > options_.retry_timeout) return WithContext(failure, "gave up at --retry-timeout");
  if (lasted > kGracePeriod && !std::exchange(has_reported_retrying_, true)) {
    progress_.PrintLine(fmt::format("Retrying: {}", MessageOf(failure)));
  }
  return absl::OkStatus();
}

// A row with a server error is held back until the rows after it have answers. They show whether
// the fault is the row's or the whole job's.
absl::StatusOr<bool> Job::MayWriteFront() const {
  const Slot& front = window_.front();
  if (!front.is_answered) return false;
  RETURN_IF_ERROR(CheckForJobFault(front.row, successes_, runner_.model()));
  const auto other = std::ranges::find_if_not(window_, HasServerError, &Slot::row);
  RETURN_IF_ERROR(CheckServerErrors(front.row, other - window_.begin()));
  if (other != window_.end()) return other->is_answered;
  // Whatever feeds a pipe may be waiting for this row's answer before it sends the next.
  return input_end_.has_value() || !rows_.input().is_file() || inbox_->IsFull();
}

absl::Status Job::WriteAnsweredRows() {
  while (!window_.empty()) {
    ASSIGN_OR_RETURN(const bool may_write, MayWriteFront());
    if (!may_write) break;
    const Slot& slot = window_.front();
    RETURN_IF_ERROR(WriteRow(slot.row, options_.stamp, slot.attempt.get(), output_));
    if (!slot.row.error) successes_.Add(slot.row);
    progress_.Count(slot.row, slot.usage);
    const int64_t bytes = slot.charged_bytes;
    window_.pop_front();
    inbox_->Release(bytes);
  }
  return output_.Flush();
}

}  // namespace cistern
