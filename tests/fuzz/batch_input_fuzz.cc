// Any bytes, in any encoding, split into rows, each of which is an error or a body that the server
// can parse.
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/check.h"
#include "common/utf8.h"
#include "scheduler/batch/input/row.h"
#include "scheduler/json/reader.h"

namespace cistern {
namespace {

constexpr int64_t kMaxRowBytes = 200;
constexpr size_t kReadBytes = 7;

// One of each kind: wide units, one byte a character, several, shift states and combining accents.
constexpr auto kOtherEncodings = std::to_array<std::string_view>(
    {"UTF-16LE", "UTF-32BE", "CP1252", "SHIFT_JIS", "GB18030", "CP949", "ISO-2022-JP", "CP1255"});

void ReadAll(std::string_view file, InputFormat format, std::string_view encoding) {
  const int64_t max_rows = std::ssize(file);
  const auto read = [&file] {
    const std::string bytes(file.substr(0, kReadBytes));
    file.remove_prefix(bytes.size());
    return bytes;
  };
  absl::StatusOr<RowSplitter> rows = RowSplitter::Open(read, format, encoding);
  while (rows.ok()) {
    const std::optional<RowText> text = rows->Next(kMaxRowBytes).value_or(std::nullopt);
    if (!text) return;
    CISTERN_CHECK(text->number <= max_rows && std::ssize(text->text) <= kMaxRowBytes);
    const Row row = ParseRow(*text, {.max_tokens = 1, .temperature = 0.5}, kMaxRowBytes);
    CISTERN_CHECK(IsValidUtf8(row.custom_id));
    CISTERN_CHECK(row.error ? IsValidUtf8(row.error->message) : JsonValue::Parse(row.body).ok());
  }
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  const std::string_view other = cistern::kOtherEncodings[size % cistern::kOtherEncodings.size()];
  for (const std::string_view encoding : {cistern::kDefaultEncoding, other}) {
    cistern::ReadAll(file, cistern::InputFormat::kJson, encoding);
    cistern::ReadAll(file, cistern::InputFormat::kText, encoding);
  }
  return 0;
}
