#include "scheduler/text/tokenizer/metaspace.h"

#include <algorithm>

#include "common/utf8.h"

namespace cistern::tokenizer {
namespace {

absl::StatusOr<PrependScheme> ReadPrependScheme(const Setting& step) {
  // Older files have only this switch.
  ASSIGN_OR_RETURN(const bool add_prefix_space, step["add_prefix_space"].AsBool(true));
  if (!add_prefix_space) return PrependScheme::kNever;
  const Setting scheme = step["prepend_scheme"];
  if (scheme.is_null()) return PrependScheme::kAlways;
  ASSIGN_OR_RETURN(const std::string_view name, scheme.AsString());
  if (name == "always") return PrependScheme::kAlways;
  if (name == "first") return PrependScheme::kFirst;
  if (name == "never") return PrependScheme::kNever;
  return scheme.Unsupported();
}

}  // namespace

absl::StatusOr<Metaspace> Metaspace::Read(const Setting& step) {
  ASSIGN_OR_RETURN(const std::string_view mark, step["replacement"].AsString());
  if (CountCharacters(mark) != 1) {
    return Invalid("{}.replacement must be one character", step.path());
  }
  ASSIGN_OR_RETURN(const PrependScheme prefix, ReadPrependScheme(step));
  return Metaspace{std::string(mark), prefix};
}

absl::StatusOr<std::string> Metaspace::Apply(std::string_view piece, bool starts_text,
                                             size_t max_bytes) const {
  const bool adds_prefix =
      GetsPrefix(prefix, starts_text) && !piece.starts_with(' ') && !piece.starts_with(mark);
  const size_t size = (adds_prefix ? mark.size() : 0) + piece.size() +
                      std::ranges::count(piece, ' ') * (mark.size() - 1);
  if (size > max_bytes) {
    return absl::OutOfRangeError(
        fmt::format("marking its spaces makes the text longer than {} bytes", max_bytes));
  }
  std::string marked;
  marked.reserve(size);
  if (adds_prefix) marked += mark;
  for (const char byte : piece) {
    if (byte == ' ') {
      marked += mark;
    } else {
      marked += byte;
    }
  }
  return marked;
}

}  // namespace cistern::tokenizer
