#include "tests/gpusim/runtime/settings.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <map>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

uint64_t ParseCount(std::string_view text, const char* variable) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) {
    Fail(cudaErrorInitializationError, variable, " has `", text, "` where a number belongs");
  }
  return value;
}

Settings::Failure ParseFailure(std::string_view text) {
  const bool lasting = text.ends_with('+');
  if (lasting) text.remove_suffix(1);
  const size_t colon = text.find(':');
  const int64_t call =
      colon == std::string_view::npos ? 1 : ParseCount(text.substr(colon + 1), "GPUSIM_FAIL");
  return {std::string(text.substr(0, colon)), call, lasting};
}

}  // namespace

Settings Settings::FromEnvironment() {
  Settings settings;
  if (const std::string_view memory = Variable("GPUSIM_MEMORY"); !memory.empty()) {
    settings.memory_bytes = ParseCount(memory, "GPUSIM_MEMORY");
  }
  if (const std::string_view devices = Variable("GPUSIM_DEVICES"); !devices.empty()) {
    settings.num_devices = ParseCount(devices, "GPUSIM_DEVICES");
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') settings.num_devices = 0;

  for (std::string_view rest = Variable("GPUSIM_FAIL"); !rest.empty();) {
    const std::string_view first = rest.substr(0, rest.find(','));
    settings.failures.push_back(ParseFailure(first));
    rest.remove_prefix(std::min(rest.size(), first.size() + 1));
  }

  if (const std::string_view broken = Variable("GPUSIM_BREAK"); !broken.empty()) {
    const std::map<std::string_view, bool*> faults = {
        {"mma", &settings.break_mma},
        {"gemm", &settings.break_gemm},
        {"first-gemm", &settings.break_first_gemm},
        {"first-gemm-columns", &settings.narrow_first_gemm},
        {"sums", &settings.break_sums},
        {"f32-sums", &settings.break_f32_sums},
        {"fp8", &settings.break_fp8},
        {"fp8-columns", &settings.narrow_fp8}};
    const std::map<std::string_view, Swap> swaps = {{"prmt", {"prmt.b32", "mad.lo.s32"}},
                                                    {"sqrt", {"sqrt.rn.f32", "abs.f32"}}};
    if (faults.contains(broken)) {
      *faults.at(broken) = true;
    } else if (swaps.contains(broken)) {
      settings.swap = swaps.at(broken);
    } else {
      Fail(cudaErrorInitializationError, "GPUSIM_BREAK names nothing that can be broken");
    }
  }

  settings.has_fp8 = Variable("GPUSIM_KIND") == "ada";
  settings.integrated = Variable("GPUSIM_KIND") == "integrated";
  settings.drives_display = Variable("GPUSIM_KIND") == "desktop";
  if (const std::string_view bytes = Variable("GPUSIM_NEIGHBOUR"); !bytes.empty()) {
    settings.neighbour_bytes = ParseCount(bytes, "GPUSIM_NEIGHBOUR");
  }

  settings.stats_path = Variable("GPUSIM_STATS");
  if (const size_t at = settings.stats_path.find("%p"); at != std::string::npos) {
    settings.stats_path.replace(at, 2, std::to_string(getpid()));
  }
  return settings;
}

bool Settings::ShouldFail(std::string_view function) {
  bool fails = false;
  for (Failure& failure : failures) {
    if (failure.function != function) continue;
    ++failure.calls_seen;
    fails |=
        failure.lasting ? failure.calls_seen >= failure.call : failure.calls_seen == failure.call;
  }
  return fails;
}

}  // namespace cistern::gpusim
