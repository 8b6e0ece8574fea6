#include "scheduler/batch/input/text_source.h"

#include <array>

#include "common/utf8.h"

namespace cistern {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
constexpr char kNeverInUtf8 = '\xFF';

struct Signature {
  std::string_view start;
  std::string_view problem;
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"\x1F\x8B", "is compressed with gzip: unpack it, or pipe `zcat` into `-i -`"},
    {"\x28\xB5\x2F\xFD", "is compressed with zstd: unpack it, or pipe `zstdcat` into `-i -`"},
    {"\xFD"
     "7zXZ",
     "is compressed with xz: unpack it, or pipe `xzcat` into `-i -`"},
    {"BZh91AY", "is compressed with bzip2: unpack it, or pipe `bzcat` into `-i -`"},
    {"PK\x03\x04", "is a zip archive, or an Excel or Word file: export it as JSON Lines"},
    {"\xD0\xCF\x11\xE0", "is an Excel or Word file: export it as JSON Lines"},
    {"PAR1\x15", "is a Parquet file: export it as JSON Lines"},
    {"ARROW1\0"sv, "is an Arrow file: export it as JSON Lines"},
    {"%PDF-", "is a PDF file, not text"},
    {"{\\rtf", "is rich text (RTF): save it as plain text"},
});

// Enough for every signature. A line of text shorter than this is told by its line ending.
constexpr size_t kDetectionBytes = 8;

// The length of the character that a space with this first byte would be.
size_t SpaceBytes(char first) {
  if (first == kByteOrderMark.front()) return kByteOrderMark.size();
  return first == kNoBreakSpace.front() ? kNoBreakSpace.size() : 1;
}

// Whether each byte ends a run: it could begin a space, or means something in JSON.
constexpr std::array<bool, 256> kEndsRun = [] {
  std::array<bool, 256> ends{};
  for (const char byte : " \t\n\v\f\x1A\xEF\xC2\"\\{}[],:"sv)
    ends[static_cast<uint8_t>(byte)] = true;
  return ends;
}();

// By a byte order mark, or a first character that is ASCII.
bool IsUtf32(std::string_view start) {
  return start.size() >= 4 && start.starts_with("\0\0"sv) != (start.substr(2, 2) == "\0\0"sv);
}

// Without a byte order mark: by a line ending, or two first characters that are ASCII. `high_byte`
// is the place of that in each unit.
bool LooksLikeUtf16(std::string_view start, size_t high_byte) {
  bool has_line_ending = false;
  int num_ascii = 0;
  for (size_t i = 0; i + 2 <= start.size(); i += 2) {
    if (start[i + high_byte] != '\0') continue;
    const char low = start[i + 1 - high_byte];
    if (low == '\0') return false;
    has_line_ending |= low == '\n' || low == '\r';
    if (i < 4) ++num_ascii;
  }
  return has_line_ending || num_ascii == 2;
}

bool IsSurrogate(char32_t unit, char32_t first) { return unit >= first && unit < first + 0x400; }

}  // namespace

bool IsSpace(std::string_view character) {
  if (character.size() == 1) return " \t\n\v\f\x1A"sv.find(character[0]) != std::string_view::npos;
  return character == kByteOrderMark || character == kNoBreakSpace;
}

std::string_view SkipSpaces(std::string_view text) {
  while (!text.empty() && IsSpace(text.substr(0, SpaceBytes(text[0])))) {
    text.remove_prefix(SpaceBytes(text[0]));
  }
  return text;
}

std::string_view TextSource::Peek() {
  while (buffered().empty()) {
    if (!ReadMore()) return {};
  }
  size_t end = position_;
  while (end < text_.size() && !kEndsRun[static_cast<uint8_t>(text_[end])]) ++end;
  if (end > position_) return buffered().substr(0, end - position_);

  const size_t size = SpaceBytes(text_[position_]);
  while (buffered().size() < size && ReadMore()) continue;
  const std::string_view character = buffered().substr(0, size);
  return size == 1 || IsSpace(character) ? character : character.substr(0, 1);
}

bool TextSource::ReadMore() {
  if (at_end_ || !status_.ok()) return false;
  const absl::StatusOr<std::string> bytes = bytes_();
  status_ = bytes.status();
  if (!status_.ok()) return false;
  at_end_ = bytes->empty();
  undecoded_ += *bytes;
  if (encoding_ == Encoding::kUnknown) {
    const bool has_line = undecoded_.size() > 1 && undecoded_.ends_with('\n');
    if (undecoded_.size() < kDetectionBytes && !has_line && !at_end_) return true;
    status_ = DetectEncoding();
    if (!status_.ok()) return false;
  }
  text_.erase(0, std::exchange(position_, 0));
  Decode();
  return true;
}

absl::Status TextSource::DetectEncoding() {
  const std::string_view start = undecoded_;
  for (const Signature& signature : kSignatures) {
    if (start.starts_with(signature.start)) return Invalid("{}", signature.problem);
  }
  if (IsUtf32(start)) return Invalid("is in UTF-32: save it as UTF-8");
  encoding_ = Encoding::kUtf8;
  if (LooksLikeUtf16(start, /*high_byte=*/0)) encoding_ = Encoding::kUtf16Big;
  if (LooksLikeUtf16(start, /*high_byte=*/1)) encoding_ = Encoding::kUtf16Little;
  if (start.starts_with("\xFE\xFF")) encoding_ = Encoding::kUtf16Big;
  if (start.starts_with("\xFF\xFE")) encoding_ = Encoding::kUtf16Little;
  return absl::OkStatus();
}

void TextSource::Decode() {
  std::string decoded;
  if (encoding_ == Encoding::kUtf8) {
    decoded = std::exchange(undecoded_, {});
  } else {
    undecoded_.erase(0, DecodeUtf16(decoded));
    if (at_end_ && !undecoded_.empty()) decoded += kNeverInUtf8;
  }
  if (!after_return_ && decoded.find('\r') == std::string::npos) {
    text_ += decoded;
    return;
  }
  for (const char byte : decoded) {
    if (byte != '\n' || !after_return_) text_ += byte == '\r' ? '\n' : byte;
    after_return_ = byte == '\r';
  }
}

// Returns how many bytes it has used, which leaves out a character that is still incomplete.
size_t TextSource::DecodeUtf16(std::string& out) const {
  const size_t high_byte = encoding_ == Encoding::kUtf16Little ? 1 : 0;
  const auto unit_at = [&](size_t index) -> char32_t {
    return static_cast<uint8_t>(undecoded_[index + high_byte]) << 8 |
           static_cast<uint8_t>(undecoded_[index + 1 - high_byte]);
  };
  size_t used = 0;
  for (; used + 2 <= undecoded_.size(); used += 2) {
    const char32_t unit = unit_at(used);
    const bool leads = IsSurrogate(unit, 0xD800);
    if (leads && used + 4 > undecoded_.size()) break;
    if (leads && IsSurrogate(unit_at(used + 2), 0xDC00)) {
      used += 2;
      AppendCharacter(0x10000 + ((unit - 0xD800) << 10) + (unit_at(used) - 0xDC00), out);
    } else if (leads || IsSurrogate(unit, 0xDC00)) {
      out += kNeverInUtf8;
    } else {
      AppendCharacter(unit, out);
    }
  }
  return used;
}

}  // namespace cistern
