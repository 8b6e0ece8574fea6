#include "scheduler/plan/byte_size.h"

#include <absl/strings/ascii.h>

#include <charconv>
#include <cmath>

#include "common/units.h"

namespace cistern {

absl::StatusOr<int64_t> ParseByteSize(std::string_view text) {
  absl::Status malformed = Invalid("\"{}\" is not a size such as 1GiB, 1.5GB or 512Mi", text);
  std::string lower(text);
  absl::StripAsciiWhitespace(&lower);
  absl::AsciiStrToLower(&lower);

  double number = 0;
  const char* const end = lower.data() + lower.size();
  const auto [rest, error] = std::from_chars(lower.data(), end, number, std::chars_format::fixed);
  if (error != std::errc()) return malformed;

  std::string_view unit(rest, end);
  if (unit.starts_with(' ')) unit.remove_prefix(1);
  if (unit.ends_with('b')) unit.remove_suffix(1);
  if (!unit.empty()) {
    const size_t power = std::string_view("kmgt").find(unit.front());
    unit.remove_prefix(1);
    if (power == std::string_view::npos || (!unit.empty() && unit != "i")) return malformed;
    number *= std::pow(unit.empty() ? 1000 : 1024, power + 1);
  }
  if (number == 0 || (number >= 1 && number < 0x1p60)) return std::llround(number);
  return Invalid("the size \"{}\" is out of range", text);
}

std::string FormatMiB(int64_t bytes) {
  return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / kMiB);
}

}  // namespace cistern
