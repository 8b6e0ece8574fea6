#include "scheduler/hub/progress.h"

#include <fmt/core.h>

#include <algorithm>
#include <ostream>

#include "common/units.h"

namespace cistern {
namespace {

constexpr std::chrono::milliseconds kBarInterval{100};
constexpr std::chrono::milliseconds kLineInterval{5000};
constexpr int kBarWidth = 30;

}  // namespace

std::string InMebibytes(int64_t bytes) {
  return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / kMiB);
}

DownloadProgress::DownloadProgress(const HubOptions& options)
    : out_(options.progress), is_terminal_(options.progress_is_terminal) {}

void DownloadProgress::Say(std::string_view message) {
  EndBar();
  if (out_ != nullptr) *out_ << fmt::format("{}\n", message) << std::flush;
}

void DownloadProgress::Start(const std::string& name, int64_t done_bytes, int64_t total_bytes) {
  name_ = name;
  total_bytes_ = total_bytes;
  start_bytes_ = done_bytes;
  started_ = last_shown_ = Clock::now();
  Say(fmt::format("{} {}", done_bytes > 0 ? "Resuming" : "Downloading", name));
}

void DownloadProgress::Advance(int64_t done_bytes) {
  // Small files are over before a figure is worth showing.
  if (out_ == nullptr || total_bytes_ < kMiB) return;
  const Clock::time_point now = Clock::now();
  const bool is_due = now - last_shown_ >= (is_terminal_ ? kBarInterval : kLineInterval);
  if (!is_due && done_bytes < total_bytes_) return;
  last_shown_ = now;

  const double share = static_cast<double>(done_bytes) / static_cast<double>(total_bytes_);
  const double seconds = std::max(std::chrono::duration<double>(now - started_).count(), 1e-3);
  const double rate =
      static_cast<double>(std::max<int64_t>(done_bytes - start_bytes_, 0)) / seconds;
  const std::string figures =
      fmt::format("{:3}% of {}, {}/s", static_cast<int>(100 * share), InMebibytes(total_bytes_),
                  InMebibytes(static_cast<int64_t>(rate)));
  if (is_terminal_) {
    const std::string bar(static_cast<size_t>(share * kBarWidth), '=');
    *out_ << fmt::format("\r  [{:<{}}] {}\x1b[K", bar, kBarWidth, figures) << std::flush;
    bar_is_open_ = true;
  } else {
    Say(fmt::format("  {}: {}", name_, figures));
  }
}

void DownloadProgress::EndBar() {
  if (bar_is_open_) *out_ << '\n' << std::flush;
  bar_is_open_ = false;
}

}  // namespace cistern
