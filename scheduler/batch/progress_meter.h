#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/batch/input/row.h"
#include "scheduler/dialects/usage.h"

namespace cistern {

// Counts a job's rows and shows its progress on stderr: as a bar, or as a line every few seconds.
class ProgressMeter {
 public:
  struct Rows {
    int64_t num_done = 0;
    int64_t num_failed = 0;
  };

  // `earlier` counts the rows that are already in the output.
  ProgressMeter(Rows earlier, std::optional<int64_t> num_expected, bool draws_bar)
      : earlier_(earlier), rows_(earlier), num_expected_(num_expected), draws_bar_(draws_bar) {}
  ProgressMeter(const ProgressMeter&) = delete;
  ProgressMeter& operator=(const ProgressMeter&) = delete;
  ~ProgressMeter() { EraseBar(); }

  const Rows& rows() const { return rows_; }

  // Counts a row that has been written, and prints the first few errors.
  void Count(const Row& row, const Usage& usage);

  void PrintLine(std::string_view line);
  void ShowIfDue();
  void PrintSummary(std::string_view output_name);

 private:
  using Clock = std::chrono::steady_clock;

  double seconds() const;
  void EraseBar();

  const Rows earlier_;
  Rows rows_;
  Usage usage_;
  const std::optional<int64_t> num_expected_;
  const bool draws_bar_;
  bool bar_is_drawn_ = false;
  const Clock::time_point started_at_ = Clock::now();
  Clock::time_point shown_at_;
};

}  // namespace cistern
