#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/batch/input/row.h"
#include "scheduler/dialects/openai/reply.h"

namespace cistern {

// Counts a job's rows, and tells the user on stderr how it is going: with a bar, or else with a
// line every few seconds.
class Tally {
 public:
  struct Rows {
    int64_t num_done = 0;
    int64_t num_failed = 0;
  };

  // `earlier` are those in the output already.
  Tally(Rows earlier, std::optional<int64_t> num_expected, bool draws_bar)
      : earlier_(earlier), rows_(earlier), num_expected_(num_expected), draws_bar_(draws_bar) {}
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;
  ~Tally() { EraseBar(); }

  const Rows& rows() const { return rows_; }

  // A row that has been written. The first few errors are shown.
  void Count(const Row& row, const Usage& usage);

  void Say(std::string_view line);
  void ShowIfDue();
  void SaySummary(std::string_view output_name);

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
