#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <stop_token>

#include "scheduler/batch/input/row_reader.h"
#include "scheduler/batch/job_fault.h"
#include "scheduler/batch/job_inbox.h"
#include "scheduler/batch/output/output_file.h"
#include "scheduler/batch/output/row_id.h"
#include "scheduler/batch/runner.h"
#include "scheduler/batch/tally.h"
#include "scheduler/batch/throttle.h"

namespace cistern {

// Moves rows through a window that is bounded in bytes: they come in at the back as a thread reads
// them, run in any order, and leave from the front as they are written.
class Job {
 public:
  struct Options {
    RowDefaults defaults;
    JobStamp stamp;
    std::chrono::milliseconds retry_timeout{};  // Of refusals with no answer between them.
    std::function<absl::Status()> check_stop;   // An error ends the job, between two rows.
  };

  // The references must outlive it.
  Job(Options options, RowReader& rows, Runner& runner, OutputFile& output, Tally& tally,
      Successes& successes);

  // Runs the rest of the rows. However it ends, all that finished in order is on disk.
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
  absl::Status Settle(Slot& slot, absl::StatusOr<Attempt::Answer> answer);
  absl::Status RetryLater(Slot& slot, const absl::Status& refusal);
  absl::Status ProbeIfSilent();
  absl::Status BearWith(const absl::Status& trouble, Throttle::Clock::duration lasted);
  absl::Status WriteAnsweredRows();
  absl::StatusOr<bool> MayWriteFront() const;
  Slot& SlotOf(int64_t row_number) { return window_[row_number - window_.front().row.number]; }

  const Options options_;
  RowReader& rows_;
  Runner& runner_;
  OutputFile& output_;
  Tally& tally_;
  Successes& successes_;

  const std::shared_ptr<JobInbox> inbox_;  // An attempt's end can be posted after the job is gone.
  std::deque<Slot> window_;
  std::set<int64_t> unstarted_;  // Row numbers.
  int64_t last_started_ = 0;
  Throttle throttle_;
  Throttle::Clock::time_point heard_at_;  // When the runner last gave any sign of life.
  bool has_reported_trouble_ = false;
};

}  // namespace cistern
