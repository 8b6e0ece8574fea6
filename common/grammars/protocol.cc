#include "common/grammars/protocol.h"

#include <algorithm>

#include "common/field_error.h"

namespace cistern::grammar_protocol {
namespace {

// An error may quote a client's text, and a reply has a limit.
constexpr size_t kMaxProblemBytes = 2 * kKiB;

// Cuts between characters.
std::string_view Shortened(std::string_view text) {
  if (text.size() <= kMaxProblemBytes) return text;
  size_t size = kMaxProblemBytes;
  while (size > 0 && (text[size] & 0xC0) == 0x80) --size;
  return text.substr(0, size);
}

}  // namespace

Outcome Outcome::From(const absl::Status& status) {
  std::string field = FieldOf(status);
  std::string_view problem = MessageOf(status);
  if (const std::string prefix = field + ": "; problem.starts_with(prefix)) {
    problem.remove_prefix(prefix.size());
  }
  return {static_cast<int32_t>(status.code()), std::move(field), std::string(Shortened(problem))};
}

absl::Status Outcome::ToStatus(std::string_view default_field) const {
  const absl::Status status(static_cast<absl::StatusCode>(code), problem);
  const std::string_view named = field.empty() ? default_field : field;
  return absl::IsInvalidArgument(status) && !named.empty() ? FieldError(named, problem) : status;
}

std::string_view MainFieldOf(const Grammar& grammar) {
  if (grammar.pieces.empty()) return {};
  const auto length = [](const GrammarPiece& piece) { return piece.text.size(); };
  return std::ranges::max_element(grammar.pieces, {}, length)->field;
}

}  // namespace cistern::grammar_protocol
