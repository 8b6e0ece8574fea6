#include "common/model/quantized/module_pattern.h"

#include <absl/strings/ascii.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cstdint>

#include "common/model/formats/stored_tensor.h"

namespace cistern {
namespace {

constexpr size_t kMaxRegexBytes = 1 << 14;
constexpr uint32_t kMaxMatchSteps = 100'000;
constexpr uint32_t kMaxMatchHeapKib = 1024;

PCRE2_SPTR UnitsOf(const std::string& text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

absl::StatusOr<ModulePattern> ModulePattern::Regex(std::string regex) {
  if (regex.size() > kMaxRegexBytes) {
    return Invalid("a pattern has more than {} bytes", kMaxRegexBytes);
  }
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(UnitsOf(regex), regex.size(), PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) return Invalid("\"{}\" is not a regular expression", Printable(regex));
  return ModulePattern(std::move(regex), {code, pcre2_code_free});
}

std::string ModulePattern::Escape(std::string_view text) {
  std::string regex;
  for (const char character : text) {
    if (absl::ascii_ispunct(character)) regex += '\\';
    regex += character;
  }
  return regex;
}

absl::StatusOr<bool> ModulePattern::Matches(const Module& module) const {
  if (regex_ == nullptr) {
    return text_ == module.class_name || std::ranges::count(module.names, text_) > 0;
  }
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (limits == nullptr || match == nullptr) return absl::ResourceExhaustedError("out of memory");
  pcre2_set_match_limit(limits.get(), kMaxMatchSteps);
  pcre2_set_heap_limit(limits.get(), kMaxMatchHeapKib);
  for (const std::string& name : module.names) {
    const int result =
        pcre2_match(regex_.get(), UnitsOf(name), name.size(), 0, 0, match.get(), limits.get());
    if (result >= 0) return true;
    if (result != PCRE2_ERROR_NOMATCH) {
      return Invalid("the pattern \"{}\" takes too long to match {}", Printable(text_), name);
    }
  }
  return false;
}

}  // namespace cistern
