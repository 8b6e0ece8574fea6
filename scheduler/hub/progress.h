#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "scheduler/hub/hub_options.h"

namespace cistern {

// Formats a size, such as "256.6 MiB".
std::string InMebibytes(int64_t bytes);

// Tells the user how downloads are going: with a bar on a terminal, and elsewhere with a line every
// few seconds. Not thread-safe.
class DownloadProgress {
 public:
  explicit DownloadProgress(const HubOptions& options);
  DownloadProgress(const DownloadProgress&) = delete;
  DownloadProgress& operator=(const DownloadProgress&) = delete;
  ~DownloadProgress() { EndBar(); }

  // Prints a message on a line of its own.
  void Say(std::string_view message);

  void Start(const std::string& name, int64_t done_bytes, int64_t total_bytes);
  void Advance(int64_t done_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void EndBar();

  std::ostream* out_;
  bool is_terminal_;
  bool bar_is_open_ = false;

  std::string name_;
  int64_t total_bytes_ = 0;
  int64_t start_bytes_ = 0;
  Clock::time_point started_;
  Clock::time_point last_shown_;
};

}  // namespace cistern
