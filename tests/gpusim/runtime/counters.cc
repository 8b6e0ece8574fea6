#include "tests/gpusim/runtime/counters.h"

#include <unistd.h>

#include <cstdio>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

std::string ToJson(const Counters& counters) {
  std::string json = "{\n";
  const auto add = [&](const char* name, uint64_t value) {
    json += Cat("  \"", name, "\": ", value, ",\n");
  };
  add("device_allocations", counters.device_allocations);
  add("pinned_allocations", counters.pinned_allocations);
  add("device_bytes", counters.device_bytes);
  add("peak_device_bytes", counters.peak_device_bytes);
  add("uploads", counters.uploads);
  add("downloads", counters.downloads);
  add("waits", counters.waits);
  add("graph_launches", counters.graph_launches);
  add("kernel_launches", counters.kernel_launches);
  add("gemms", counters.gemms);
  add("nccl_calls", counters.nccl_calls);
  json += R"(  "kernels": {)";
  const char* separator = "\n";
  // A demangled name has nothing that JSON escapes.
  for (const auto& [name, kernel] : counters.kernels) {
    json += Cat(separator, "    \"", name, R"(": {"launches": )", kernel.launches,
                R"(, "busy_blocks": )", kernel.busy_blocks, R"(, "bytes_read": )",
                kernel.bytes_read, R"(, "bytes_written": )", kernel.bytes_written, "}");
    separator = ",\n";
  }
  return json + "\n  }\n}\n";
}

}  // namespace

void Counters::Write(const std::string& path) const {
  if (path.empty()) return;
  const std::string draft = Cat(path, ".", getpid());
  std::FILE* file = std::fopen(draft.c_str(), "w");
  if (file != nullptr) {
    const bool written = std::fputs(ToJson(*this).c_str(), file) >= 0;
    if (std::fclose(file) == 0 && written && std::rename(draft.c_str(), path.c_str()) == 0) return;
  }
  Fail(cudaErrorOperatingSystem, "cannot write GPUSIM_STATS to ", path);
}

}  // namespace cistern::gpusim
