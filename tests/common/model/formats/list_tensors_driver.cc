// Lets test_torch_files.py call ListTensors on a folder. Prints the most heap that it held, then a
// line for each tensor, with tabs between its name, file, type, shape, offset and size.
#include <fmt/format.h>

#include "common/model/formats/catalog.h"
#include "tests/support/heap_use.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const absl::StatusOr<cistern::Catalog> catalog = cistern::ListTensors(argv[1]);
  fmt::print("{}\n", cistern::Heap().peak_bytes);
  if (!catalog.ok()) {
    fmt::print(stderr, "{}\n", cistern::MessageOf(catalog.status()));
    return 1;
  }
  for (const auto& [name, entry] : catalog->entries) {
    const cistern::StoredTensor& tensor = entry.tensor;
    fmt::print("{}\t{}\t{}\t[{}]\t{}\t{}\n", name, catalog->files[entry.file].string(),
               tensor.dtype_name, fmt::join(tensor.shape, ","), tensor.offset_bytes,
               tensor.size_bytes);
  }
  return 0;
}
