// Any file that is accepted must describe tensors that the loader can read without leaving it.
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "common/check.h"
#include "common/model/formats/torch_file.h"
#include "tests/fuzz/stored_tensors_check.h"

namespace cistern {
namespace {

void CheckFile(std::string_view bytes) {
  static const int descriptor = memfd_create("torch_file", MFD_CLOEXEC);
  CISTERN_CHECK(ftruncate(descriptor, 0) == 0);
  CISTERN_CHECK(pwrite(descriptor, bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  CheckStoredTensors(ReadTorchFile(fmt::format("/proc/self/fd/{}", descriptor)), std::ssize(bytes));
}

std::string Word(size_t number, size_t size_bytes) {
  return {reinterpret_cast<const char*>(&number), size_bytes};
}

std::string Zeros(size_t count) {
  std::string zeros(count, '\0');
  return zeros;
}

// A zip file with this pickle and one storage.
std::string ArchiveAround(std::string_view pickle) {
  const std::string storage = Zeros(64);
  const std::pair<std::string, std::string_view> entries[] = {{"a/data.pkl", pickle},
                                                              {"a/data/0", storage}};
  std::string file;
  std::string directory;
  for (const auto& [name, data] : entries) {
    const std::string sizes = Word(data.size(), 4) + Word(data.size(), 4) + Word(name.size(), 4);
    directory +=
        fmt::format("PK\1\2{}{}{}{}{}", Zeros(16), sizes, Zeros(10), Word(file.size(), 4), name);
    file += fmt::format("PK\3\4{}{}{}{}", Zeros(14), sizes, name, data);
  }
  return file + directory + "PK\5\6" + Zeros(8) + Word(directory.size(), 4) + Word(file.size(), 6);
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  cistern::CheckFile(input);

  // Few mutations keep a zip file's offsets right, so the input is also tried as the pickle alone.
  cistern::CheckFile(cistern::ArchiveAround(input));
  return 0;
}
