// A GGUF file is refused in one line, or all that it lists can be read without leaving it.
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/check.h"
#include "common/model/gguf/gguf_file.h"
#include "common/model/gguf/gguf_model.h"
#include "common/model/part_reader.h"
#include "common/model/rope.h"

namespace cistern {
namespace {

void CheckIsOneLine(const absl::Status& status) {
  CISTERN_CHECK(MessageOf(status).find('\n') == std::string_view::npos);
  CISTERN_CHECK(!absl::IsOutOfRange(status));
}

void ReadEveryValue(const GgufFile& file) {
  for (const auto& [key, value] : file.header().values) {
    CISTERN_CHECK(value.offset_bytes + value.size_bytes <= file.header().size_bytes);
    const absl::Status results[] = {
        file.Number(key).status(),
        file.Flag(key).status(),
        file.Text(key).status(),
        file.Numbers(key).status(),
        file.Integer(key).status(),
        file.Integers(key).status(),
        file.ForEachText(key, [](std::string_view) { return absl::OkStatus(); })};
    for (const absl::Status& result : results) CheckIsOneLine(result);
  }
  for (const auto& [name, tensor] : file.header().tensors) {
    CISTERN_CHECK(tensor.offset_bytes >= file.header().size_bytes && tensor.size_bytes >= 0);
    CISTERN_CHECK(tensor.offset_bytes + tensor.size_bytes <= file.input().size_bytes());
  }
}

void ReadEveryWeight(const ModelLayout& model) {
  const std::vector<InputFile> files = InputFile::OpenAll(model.files).value();
  for (const Weight& weight : model.weights) {
    for (const WeightPart& part : weight.parts) {
      std::vector<std::byte> rows(part.rows * RowBytesAsRead(part, weight.cols));
      CISTERN_CHECK(ReadRows(files, part, 0, weight.cols, rows).ok());
    }
  }
  for (const RopeSpec& rope : model.spec.ropes) {
    RopeFrequencies(rope, model.spec.max_position_embeddings);
  }
}

void CheckGguf(std::string_view bytes) {
  static const int descriptor = memfd_create("gguf", MFD_CLOEXEC);
  const std::string path = fmt::format("/proc/self/fd/{}", descriptor);
  CISTERN_CHECK(ftruncate(descriptor, 0) == 0);
  CISTERN_CHECK(pwrite(descriptor, bytes.data(), bytes.size(), 0) == std::ssize(bytes));

  const absl::StatusOr<GgufFile> file = GgufFile::Open(path);
  CheckIsOneLine(file.status());
  if (!file.ok()) return;
  ReadEveryValue(*file);
  const absl::StatusOr<ModelLayout> model = InspectGguf(path, GgufExtent::kWhole);
  CheckIsOneLine(model.status());
  if (model.ok()) {
    ReadEveryWeight(*model);
    CISTERN_CHECK(SettingsOfGguf(path, model->spec).ok());
  }

  // The header alone is enough to plan with, and nothing less is.
  CISTERN_CHECK(ftruncate(descriptor, file->header().size_bytes) == 0);
  CISTERN_CHECK(!model.ok() || InspectGguf(path, GgufExtent::kHeaders).ok());
  CISTERN_CHECK(ftruncate(descriptor, file->header().size_bytes - 1) == 0);
  CISTERN_CHECK(absl::IsOutOfRange(GgufFile::OpenStart(path, std::ssize(bytes)).status()));
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::CheckGguf({reinterpret_cast<const char*>(data), size});
  return 0;
}
