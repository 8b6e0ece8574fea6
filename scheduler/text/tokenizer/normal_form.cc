#include "scheduler/text/tokenizer/normal_form.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "common/utf8.h"
#include "scheduler/text/tokenizer/tokenizer.h"
#include "scheduler/text/tokenizer/unicode.h"

namespace cistern::tokenizer {
namespace {

constexpr int kLongestDecomposition = 18;        // U+FDFA has this many parts.
constexpr size_t kMaxMarks = kMaxWordBytes / 2;  // A mark has at least two bytes.

int CombiningClassOf(int32_t character) {
  return utf8proc_get_property(character)->combining_class;
}

// Whether a character passes through unchanged, and stops its neighbours from composing or being
// reordered. Older versions of utf8proc would wrongly compose U+11A7 into a Hangul syllable.
bool IsInert(char32_t character) { return character == 0x11A7 || IsAfterUnicode9(character); }

// A stable counting sort by combining class.
void SortMarks(std::span<int32_t> marks) {
  if (std::ranges::is_sorted(marks, {}, CombiningClassOf)) return;
  std::array<int, 256> next_index{};
  for (const int32_t mark : marks) ++next_index[CombiningClassOf(mark)];
  std::exclusive_scan(next_index.begin(), next_index.end(), next_index.begin(), 0);
  const std::vector<int32_t> unsorted(marks.begin(), marks.end());
  for (const int32_t mark : unsorted) marks[next_index[CombiningClassOf(mark)]++] = mark;
}

// Normalizes one character at a time. utf8proc's function for a whole text is not used, because it
// needs four bytes for each character and sorts marks in quadratic time.
class Converter {
 public:
  Converter(NormalForm form, absl::FunctionRef<absl::Status(char32_t)> emit)
      : form_(form), emit_(emit) {}

  absl::Status Add(char32_t character) {
    if (character < 0x80) {  // Neither decomposes nor joins what came before.
      RETURN_IF_ERROR(Flush());
      pending_.push_back(character);
      return absl::OkStatus();
    }
    if (IsInert(character)) {
      RETURN_IF_ERROR(Flush());
      return emit_(character);
    }
    std::array<int32_t, kLongestDecomposition> parts;
    const int options = UTF8PROC_DECOMPOSE | (form_.compatibility ? UTF8PROC_COMPAT : 0);
    const size_t num_parts = utf8proc_decompose_char(
        character, parts.data(), parts.size(), static_cast<utf8proc_option_t>(options), nullptr);
    for (const int32_t part : std::span(parts.data(), num_parts)) {
      if (CombiningClassOf(part) == 0) {
        // Two base characters may compose too, as in Hangul, so the last one stays pending.
        SortAndCompose();
        RETURN_IF_ERROR(EmitAllBut(pending_.empty() ? 0 : 1));
      }
      if (pending_.size() >= kMaxMarks) {
        return absl::OutOfRangeError("the text has too many combining marks in a row");
      }
      pending_.push_back(part);
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    SortAndCompose();
    return EmitAllBut(0);
  }

 private:
  // Sorts the combining marks at the end of `pending_`, and composes if the form asks for it.
  void SortAndCompose() {
    if (pending_.size() < 2) return;
    auto marks = pending_.end();
    while (marks != pending_.begin() && CombiningClassOf(marks[-1]) != 0) --marks;
    SortMarks({marks, pending_.end()});
    if (!form_.compose) return;
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    pending_.resize(utf8proc_normalize_utf32(pending_.data(), pending_.size(), options));
  }

  absl::Status EmitAllBut(size_t num_kept) {
    const auto kept = pending_.end() - num_kept;
    for (const int32_t character : std::span(pending_.begin(), kept)) {
      RETURN_IF_ERROR(emit_(character));
    }
    pending_.erase(pending_.begin(), kept);
    return absl::OkStatus();
  }

  NormalForm form_;
  absl::FunctionRef<absl::Status(char32_t)> emit_;
  std::vector<int32_t> pending_;
};

}  // namespace

absl::Status ToNormalForm(std::string_view text, NormalForm form,
                          absl::FunctionRef<absl::Status(char32_t)> emit) {
  Converter converter(form, emit);
  while (!text.empty()) RETURN_IF_ERROR(converter.Add(PopFirstCharacter(text)));
  return converter.Flush();
}

}  // namespace cistern::tokenizer
