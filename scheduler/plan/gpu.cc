#include "scheduler/plan/gpu.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>

#include "scheduler/engine/workers/child_process.h"

namespace cistern {
namespace {

// A file in memory for a child to write. Unlike a pipe, it need not be read while the child runs.
class Capture {
 public:
  Capture() = default;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { close(descriptor_); }

  int descriptor() const { return descriptor_; }

  // The program's own line is the last: a library may have printed others before it.
  std::string LastLine() const {
    constexpr off_t kMaxBytes = 4096;
    std::string text(kMaxBytes, '\0');
    const off_t start = std::max<off_t>(0, lseek(descriptor_, 0, SEEK_END) - kMaxBytes);
    text.resize(std::max<ssize_t>(0, pread(descriptor_, text.data(), text.size(), start)));
    text.erase(text.find_last_not_of('\n') + 1);
    return text.substr(text.rfind('\n') + 1);
  }

 private:
  int descriptor_ = memfd_create("probe", MFD_CLOEXEC);
};

std::optional<Gpu> ParseReport(const std::string& line) {
  const auto report = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  const auto bytes = [&](const char* key) -> int64_t {
    return report.contains(key) && report[key].is_number_unsigned() ? report[key].get<int64_t>()
                                                                    : -1;
  };
  const auto flag = [&](const char* key) { return report.contains(key) && report[key] == true; };
  const int64_t free = bytes("free_bytes");
  const int64_t total = bytes("total_bytes");
  const int64_t resident = bytes("resident_bytes");
  if (free < 0 || total < free || resident < 0) return std::nullopt;
  if (!report.contains("name") || !report["name"].is_string()) return std::nullopt;
  const int64_t context = std::min(total - free, kMaxContextBytes);
  return Gpu{.name = report["name"].get<std::string>(),
             .available_bytes = free + context,
             .context_bytes = context,
             .resident_bytes = resident,
             .shares_host_memory = flag("shares_host_memory"),
             .drives_display = flag("drives_display")};
}

// The worker starts its complaint with its name, and the dynamic loader with its path.
std::string ReasonFor(ChildProcess& probe, const std::filesystem::path& program,
                      std::string complaint) {
  const std::string name = program.filename();
  for (const std::string& prefix : {program.string() + ": ", name + ": "}) {
    if (complaint.starts_with(prefix)) complaint.erase(0, prefix.size());
  }
  if (probe.exit_status() == 1 && !complaint.empty()) return complaint;
  return fmt::format("{} {}{}{}", name, *probe.Ending(), complaint.empty() ? "" : ": ", complaint);
}

}  // namespace

absl::StatusOr<Gpu> ProbeGpu(const std::filesystem::path& program,
                             std::chrono::milliseconds timeout, int ordinal) {
  const std::string name = program.filename();
  if (std::error_code error; !exists(program, error)) {
    return absl::NotFoundError(fmt::format("this build has no {}", name));
  }
  const Capture output;
  const Capture errors;
  if (output.descriptor() < 0 || errors.descriptor() < 0) return SystemError(errno, "memfd_create");
  ASSIGN_OR_RETURN(const std::unique_ptr<ChildProcess> probe,
                   ChildProcess::Start({program, "--probe", "--gpu", std::to_string(ordinal)},
                                       output.descriptor(), errors.descriptor()));
  if (!probe->WaitFor(timeout)) {
    return absl::DeadlineExceededError(fmt::format("{} --probe did not answer in {:g} seconds",
                                                   name,
                                                   std::chrono::duration<double>(timeout).count()));
  }
  if (probe->exit_status() != 0) {
    return absl::UnavailableError(ReasonFor(*probe, program, errors.LastLine()));
  }
  if (const std::optional<Gpu> gpu = ParseReport(output.LastLine())) return *gpu;
  return absl::InternalError(fmt::format("{} --probe did not describe a GPU", name));
}

absl::StatusOr<Gpu> ProbeGpus(const std::filesystem::path& program,
                              std::chrono::milliseconds timeout, int count) {
  ASSIGN_OR_RETURN(Gpu worst, ProbeGpu(program, timeout));
  for (int ordinal = 1; ordinal < count; ++ordinal) {
    const absl::StatusOr<Gpu> gpu = ProbeGpu(program, timeout, ordinal);
    RETURN_IF_ERROR(
        WithContext(gpu.status(), fmt::format("rank {} needs a GPU of its own", ordinal)));
    if (gpu->available_bytes < worst.available_bytes) worst.name = gpu->name;
    worst.available_bytes = std::min(worst.available_bytes, gpu->available_bytes);
    worst.context_bytes = std::max(worst.context_bytes, gpu->context_bytes);
    worst.resident_bytes = std::max(worst.resident_bytes, gpu->resident_bytes);
    worst.shares_host_memory |= gpu->shares_host_memory;
    worst.drives_display |= gpu->drives_display;
  }
  return worst;
}

}  // namespace cistern
