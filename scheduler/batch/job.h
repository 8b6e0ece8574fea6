#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <stop_token>

#include "scheduler/batch/input/row_reader.h"
#include "scheduler/batch/job_fault.h"
#include "scheduler/batch/job_inbox.h"
#include "scheduler/batch/output/output_file.h"
#include "scheduler/batch/output/row_id.h"
#include "scheduler/batch/progress_meter.h"
#include "scheduler/batch/runner.h"
#include "scheduler/batch/throttle.h"

namespace cistern {

// Runs rows and writes their answers in the input's order. Rows wait in a queue, the window, which
// is bounded in bytes. A reader thread adds them at the back, they finish in any order, and they
// leave from the front as they are written.
class Job {
 public:
  struct Options {
    RowDefaults defaults;
    JobStamp stamp;
    std::chrono::milliseconds retry_timeout{};  // How long to retry while no row is answered.
    std::function<absl::Status()> check_stop;   // Polled between rows. An error ends the job.
  };

  // The arguments passed by reference must outlive the job.
  Job(Options options, RowReader& rows, Runner& runner, OutputFile& output, ProgressMeter& progress,
      SuccessHistory& successes);

  // Runs the remaining rows. Even if it fails, the rows that it has written are synced to disk.
  absl::Status Run();

 private:
  struct Slot {
    Row row;
    int64_t charged_bytes = 0;
    std::unique_ptr<Attempt> attempt;
    Usage usage;
    bool is_answered = false;
  };

  void ReadRows(const std::stop_token& stop);
  absl::Status Loop();
  void Admit(Row row);
  absl::Status StartRows();
  absl::Status RecordAnswer(Slot& slot, absl::StatusOr<Attempt::Answer> answer);
  absl::Status RetryLater(Slot& slot, const absl::Status& refusal);
  absl::Status ProbeIfSilent();
  absl::Status CheckRetryTimeout(const absl::Status& failure, Throttle::Clock::duration lasted);
  absl::Status WriteAnsweredRows();
  absl::StatusOr<bool> MayWriteFront() const;
  Slot& SlotOf(int64_t row_number) { return window_[row_number - window_.front().row.number]; }

  const Options options_;
  RowReader& rows_;
  Runner& runner_;
  OutputFile& output_;
  ProgressMeter& progress_;
  SuccessHistory& successes_;

  const std::shared_ptr<JobInbox> inbox_;  // Shared, as an attempt may end after the job has.
  std::optional<absl::Status> input_end_;  // Set once the window has had the last row.
  std::deque<Slot> window_;
  std::set<int64_t> unstarted_;  // Row numbers.
  int64_t last_started_ = 0;
  Throttle throttle_;
  Throttle::Clock::time_point last_response_at_;  // When an attempt or a probe last got a response.
  bool has_reported_retrying_ = false;
};

}  // namespace cistern
