#include "scheduler/batch/input/text_decoder.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>

#include "common/units.h"

namespace cistern {
namespace {

// Stands for one invalid code unit. Row digests cover it, so stored output depends on it.
constexpr char kNeverInUtf8 = '\xFF';

// iconv takes an empty name for the locale's encoding, and what follows a slash for options.
bool IsPlainName(std::string_view name) {
  return !name.empty() && absl::ascii_isalnum(name.front()) &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isgraph(c) && c != '/'; });
}

}  // namespace

absl::StatusOr<TextDecoder> TextDecoder::Open(std::string_view encoding) {
  const std::string name(encoding);
  if (absl::EqualsIgnoreCase(name, "UTF-8")) return TextDecoder(nullptr);
  iconv_t converter = IsPlainName(name) ? iconv_open("UTF-8", name.c_str()) : nullptr;
  if (converter == nullptr || reinterpret_cast<intptr_t>(converter) == -1) {
    return Invalid(
        "\"{}\" is not an encoding that this system knows: give a name that `iconv -l` lists, such "
        "as windows-1252, latin1, Shift_JIS or UTF-16LE",
        name);
  }
  TextDecoder decoder(converter);
  // Four zero bytes are one character in UTF-32, two in UTF-16, and four in other encodings.
  const size_t num_characters = decoder.Decode(std::string(4, '\0'), /*is_last=*/true).size();
  if (num_characters == 1 || num_characters == 2) decoder.code_unit_bytes_ = 4 / num_characters;
  decoder.is_shift_jis_ = decoder.Decode("\\~", /*is_last=*/true) == "¥‾";
  return decoder;
}

std::string TextDecoder::Decode(std::string_view bytes, bool is_last) {
  if (!converter_) return std::string(bytes);
  pending_ += bytes;
  char* next = pending_.data();
  size_t num_left = pending_.size();
  std::string text;
  for (bool is_marked = false; num_left > 0;) {
    const char* start = next;
    const int error = Convert(&next, &num_left, text);
    if (error == EINVAL && !is_last) break;  // The rest of the character has yet to be read.
    if (error == 0 || error == E2BIG) continue;

    // Most converters stop before invalid bytes, but CP949's can stop after them. A code unit is
    // skipped only once a call has failed right at it, or a line ending could be lost.
    const bool has_advanced = next != start;
    if (has_advanced || !is_marked) text += kNeverInUtf8;
    is_marked = has_advanced;
    const size_t num_skipped = has_advanced ? 0 : std::min(code_unit_bytes_, num_left);
    next += num_skipped;
    num_left -= num_skipped;
  }
  // Some converters keep the last letter, in case an accent follows it.
  if (is_last) Convert(nullptr, nullptr, text);
  pending_.erase(0, pending_.size() - num_left);
  // In Shift JIS, iconv reads the bytes of \ and ~ as ¥ and ‾. That would turn JSON's escapes into
  // other text. Windows, Python and browsers all read them as ASCII.
  if (is_shift_jis_) absl::StrReplaceAll({{"¥", "\\"}, {"‾", "~"}}, &text);
  return text;
}

// One call of iconv, which appends to `text`. Returns its errno, or 0.
int TextDecoder::Convert(char** bytes, size_t* num_bytes, std::string& text) {
  std::array<char, 32 * kKiB> buffer;
  char* end = buffer.data();
  size_t num_free = buffer.size();
  const int error =
      iconv(converter_.get(), bytes, num_bytes, &end, &num_free) == SIZE_MAX ? errno : 0;
  text.append(buffer.data(), end);
  return error;
}

}  // namespace cistern
