#include "scheduler/text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <absl/cleanup/cleanup.h>
#include <pcre2.h>

#include <array>
#include <string>

#include "common/check.h"
#include "common/utf8.h"
#include "scheduler/text/tokenizer/regex_dialect.h"

namespace cistern::tokenizer {
namespace {

// Compiled patterns backtrack within 32 KiB of stack, but PCRE2's interpreter backtracks on the
// heap, with no useful limit by default. This prefix limits it to 1 MiB, of which the usual
// patterns take 20 KiB.
constexpr const char* kInterpreterLimit = "(*LIMIT_HEAP=1024)";

PCRE2_SPTR UnitsOf(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string DescribeError(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

size_t NextCharacter(std::string_view text, size_t position) {
  ++position;
  while (position < text.size() && IsContinuationByte(text[position])) ++position;
  return position;
}

}  // namespace

void Pattern::FreeCode::operator()(pcre2_code* code) const { pcre2_code_free(code); }

absl::StatusOr<Pattern> Pattern::Compile(std::string_view source, uint32_t options) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(UnitsOf(source), source.size(), PCRE2_UTF | options, &error, &offset, nullptr);
  if (code == nullptr) return Invalid("the pattern is not valid: {}", DescribeError(error));

  // Where the system forbids executable memory this fails, and matching is interpreted.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return Pattern(code);
}

absl::StatusOr<Pattern> Pattern::FromRegex(std::string_view regex) {
  ASSIGN_OR_RETURN(const std::string source, TranslateRegex(regex));
  return Compile(kInterpreterLimit + source, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
}

absl::StatusOr<Pattern> Pattern::FromString(std::string_view text) {
  return Compile(text, PCRE2_LITERAL);
}

absl::StatusOr<Pattern> Pattern::Read(const Setting& setting) {
  const bool is_regex = !setting["Regex"].is_null();
  ASSIGN_OR_RETURN(const std::string_view text, setting[is_regex ? "Regex" : "String"].AsString());
  absl::StatusOr<Pattern> pattern = is_regex ? FromRegex(text) : FromString(text);
  if (!pattern.ok()) return WithContext(pattern.status(), setting.path());
  return pattern;
}

absl::Status Pattern::Partition(std::string_view text, Visitor visit) const {
  if (text.empty()) return absl::OkStatus();
  return test_ != nullptr ? PartitionByCharacter(text, visit) : PartitionByRegex(text, visit);
}

absl::Status Pattern::PartitionByCharacter(std::string_view text, Visitor visit) const {
  size_t visited = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t begin = text.size() - rest.size();
    if (!test_(PopFirstCharacter(rest))) continue;
    if (begin > visited) RETURN_IF_ERROR(visit(text.substr(visited, begin - visited), false));
    visited = text.size() - rest.size();
    RETURN_IF_ERROR(visit(text.substr(begin, visited - begin), true));
  }
  return visited < text.size() ? visit(text.substr(visited), false) : absl::OkStatus();
}

absl::Status Pattern::PartitionByRegex(std::string_view text, Visitor visit) const {
  pcre2_match_data* match = pcre2_match_data_create(1, nullptr);
  CISTERN_CHECK(match != nullptr);
  const absl::Cleanup free_match = [match] { pcre2_match_data_free(match); };
  const size_t* bounds = pcre2_get_ovector_pointer(match);

  size_t visited = 0;
  bool has_matched = false;
  for (size_t from = 0; from <= text.size();) {
    const int result = pcre2_match(code_.get(), UnitsOf(text), text.size(), from,
                                   PCRE2_NO_UTF_CHECK, match, nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      return absl::OutOfRangeError("the tokenizer's pattern gave up: " + DescribeError(result));
    }
    const size_t begin = bounds[0];
    const size_t end = bounds[1];
    if (has_matched && end == visited) {  // Skips an empty match right after another match.
      from = NextCharacter(text, from);
      continue;
    }
    if (begin > visited) RETURN_IF_ERROR(visit(text.substr(visited, begin - visited), false));
    RETURN_IF_ERROR(visit(text.substr(begin, end - begin), true));
    from = visited = end;
    has_matched = true;
  }
  return visited < text.size() ? visit(text.substr(visited), false) : absl::OkStatus();
}

}  // namespace cistern::tokenizer
