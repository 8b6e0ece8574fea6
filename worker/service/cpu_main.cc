#include <hwy/targets.h>

#include <cstddef>
#include <cstdlib>
#include <string_view>

#include "worker/service/cpu_device.h"
#include "worker/service/worker_main.h"

namespace cistern {
namespace {

absl::StatusOr<Device> MakeDevice() {
  const char* const limit = std::getenv("CISTERN_MAX_ISA");
  if (limit == nullptr || *limit == '\0') return CpuDevice();
  if (std::string_view(limit) != "avx2") return Invalid("CISTERN_MAX_ISA can only be avx2");
  hwy::DisableTargets(HWY_AVX3);
  return CpuDevice(cpu::IntegerUnit::kPlain);
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  return cistern::WorkerMain(
      {argv, static_cast<size_t>(argc)},
      {.name = "cistern-worker", .make_device = [](const auto&) { return cistern::MakeDevice(); }});
}
