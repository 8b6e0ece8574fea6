// Any bytes split into rows, each of which is an error or a body that the server can parse.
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

void ReadAll(std::string_view file, InputFormat format) {
  const int64_t max_rows = std::ssize(file);
  const auto read = [&file] {
    const std::string bytes(file.substr(0, kReadBytes));
    file.remove_prefix(bytes.size());
    return bytes;
  };
  absl::StatusOr<RowSplitter> rows = RowSplitter::Open(read, format);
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
  cistern::ReadAll(file, cistern::InputFormat::kJson);
  cistern::ReadAll(file, cistern::InputFormat::kText);
  return 0;
}
