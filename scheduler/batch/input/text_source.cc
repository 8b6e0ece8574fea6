#include "scheduler/batch/input/text_source.h"

#include <absl/strings/str_replace.h>

#include <array>
#include <cstdint>

#include "common/utf8.h"

namespace cistern {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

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

// Enough for every signature and byte order mark.
constexpr size_t kSignatureBytes = 8;

// Empty if the file has no byte order mark.
std::string_view EncodingOfByteOrderMark(std::string_view start) {
  if (start.starts_with(kByteOrderMark)) return "UTF-8";
  if (start.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (start.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (start.starts_with("\xFE\xFF")) return "UTF-16BE";
  return "";
}

// How many bytes a space has that begins with `first`.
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

absl::StatusOr<TextSource> TextSource::Open(ByteSource bytes, std::string_view encoding) {
  // A pipe may send one short line, and then wait for its answer.
  std::string start;
  bool at_end = false;
  while (!at_end && start.size() < kSignatureBytes && !start.ends_with('\n')) {
    ASSIGN_OR_RETURN(const std::string more, bytes());
    at_end = more.empty();
    start += more;
  }
  for (const Signature& signature : kSignatures) {
    if (start.starts_with(signature.start)) return Invalid("{}", signature.problem);
  }
  const std::string_view marked = EncodingOfByteOrderMark(start);
  if (!marked.empty()) encoding = marked;
  ASSIGN_OR_RETURN(TextDecoder decoder, TextDecoder::Open(encoding));
  TextSource source(std::move(bytes), encoding, std::move(decoder));
  source.at_end_ = at_end;
  source.Append(start);
  return source;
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
  Append(*bytes);
  return true;
}

void TextSource::Append(std::string_view bytes) {
  std::string decoded = decoder_.Decode(bytes, /*is_last=*/at_end_);
  if (decoded.empty()) return;
  if (ended_with_return_ && decoded.starts_with('\n')) decoded.erase(0, 1);
  ended_with_return_ = decoded.ends_with('\r');
  text_.erase(0, std::exchange(position_, 0));
  text_ += absl::StrReplaceAll(decoded, {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace cistern
