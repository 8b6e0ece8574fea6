// Any header that is accepted must describe tensors that the loader can read without leaving them.
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/model/formats/safetensors.h"
#include "tests/fuzz/stored_tensors_check.h"

namespace cistern {
namespace {

void CheckFile(std::string_view file) {
  CheckStoredTensors(ParseSafetensorsHeader(file, std::ssize(file)), std::ssize(file));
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
