// Any header that is accepted must describe tensors that the loader can read without leaving them.
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/check.h"
#include "common/model/formats/safetensors.h"

namespace cistern {
namespace {

void CheckFile(std::string_view file) {
  const absl::StatusOr<StoredTensors> header = ParseSafetensorsHeader(file, std::ssize(file));
  if (!header.ok()) {
    CISTERN_CHECK(MessageOf(header.status()).find('\n') == std::string_view::npos);
    return;
  }
  for (const auto& [name, tensor] : *header) {
    CISTERN_CHECK(tensor.offset_bytes >= 8 && tensor.size_bytes >= 0);
    CISTERN_CHECK(tensor.offset_bytes + tensor.size_bytes <= std::ssize(file));
    if (!tensor.dtype) continue;
    int64_t bytes = BytesOf(*tensor.dtype);
    for (const int64_t extent : tensor.shape) bytes *= extent;
    CISTERN_CHECK(bytes == tensor.size_bytes);
  }
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  cistern::CheckFile(input);

  // Few mutations keep a file's length field right, so the input is also tried as the JSON alone.
  const uint64_t length = size;
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  cistern::CheckFile(file.append(input).append(256, '\0'));
  return 0;
}
